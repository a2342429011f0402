//! The value of `client-output-buffer-limit`.

use std::fmt;

use super::values::{Parsed, size};

/// Sizes of output that a client has yet to take. 0 is no limit.
#[derive(Clone, Copy, Debug, Default)]
pub struct OutputLimit {
    pub hard_bytes: u64,
    /// A client may stay at or above this size for `soft_seconds`.
    pub soft_bytes: u64,
    pub soft_seconds: u64,
}

impl OutputLimit {
    pub fn is_hard_reached(self, bytes: u64) -> bool {
        self.hard_bytes > 0 && bytes >= self.hard_bytes
    }

    pub fn is_soft_reached(self, bytes: u64) -> bool {
        self.soft_bytes > 0 && bytes >= self.soft_bytes
    }
}

#[derive(Clone, Copy, Debug)]
pub struct OutputLimits {
    normal: OutputLimit,
    /// Its hard size is how far a replica may fall behind.
    pub replica: OutputLimit,
    pubsub: OutputLimit,
}

impl Default for OutputLimits {
    fn default() -> Self {
        let limit =
            |hard_bytes, soft_bytes| OutputLimit { hard_bytes, soft_bytes, soft_seconds: 60 };
        let (replica, pubsub) = (limit(256 << 20, 64 << 20), limit(32 << 20, 8 << 20));
        Self { normal: OutputLimit::default(), replica, pubsub }
    }
}

impl OutputLimits {
    pub fn of(self, is_subscriber: bool) -> OutputLimit {
        if is_subscriber { self.pubsub } else { self.normal }
    }

    /// Changes the classes that `text` names, in groups of `class hard soft seconds`.
    pub fn change(&mut self, text: &str) -> Parsed<()> {
        let words: Vec<&str> = text.split_whitespace().collect();
        let (groups @ [_, ..], []) = words.as_chunks::<4>() else {
            return Err("Wrong number of arguments in buffer limit configuration.".into());
        };
        for [class, hard, soft, seconds] in groups {
            let limit = match &*class.to_ascii_lowercase() {
                "normal" => &mut self.normal,
                "replica" | "slave" => &mut self.replica,
                "pubsub" => &mut self.pubsub,
                _ => {
                    return Err(
                        "Invalid client class specified in buffer limit configuration.".into()
                    );
                }
            };
            let (Ok(hard_bytes), Ok(soft_bytes), Ok(soft_seconds)) =
                (size(hard, 0..=u64::MAX), size(soft, 0..=u64::MAX), seconds.parse())
            else {
                return Err(
                    "Error in hard, soft or soft_seconds setting in buffer limit configuration."
                        .into(),
                );
            };
            *limit = OutputLimit { hard_bytes, soft_bytes, soft_seconds };
        }
        Ok(())
    }
}

impl fmt::Display for OutputLimits {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let classes = [("normal", self.normal), (" slave", self.replica), (" pubsub", self.pubsub)];
        classes.into_iter().try_for_each(|(name, limit)| {
            write!(f, "{name} {} {} {}", limit.hard_bytes, limit.soft_bytes, limit.soft_seconds)
        })
    }
}
