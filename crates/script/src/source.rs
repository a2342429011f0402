//! The text of scripts and libraries, and what their first line says about them.

use bytes::Bytes;
use sha1::{Digest as _, Sha1};

use crate::{Error, Result};

/// Compiling cannot be interrupted, and Lua's lexer overflows on gigabytes.
pub(crate) const MAX_SOURCE_BYTES: usize = 64 << 20;

pub(crate) const BAD_NAME: &[u8] = b"Library names can only contain letters, numbers, or \
    underscores(_) and must be at least one character long";

/// A text's SHA-1, in lower-case hexadecimal.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Digest([u8; 40]);

impl Digest {
    pub fn of(text: &[u8]) -> Self {
        let hash = Sha1::digest(text);
        let nibble = |index: usize| (hash[index / 2] >> (4 - index % 2 * 4)) & 15;
        Self(std::array::from_fn(|index| b"0123456789abcdef"[usize::from(nibble(index))]))
    }

    /// Any text of the right length will do, since a digest is only looked up.
    pub fn parse(text: &[u8]) -> Option<Self> {
        Some(Self(<[u8; 40]>::try_from(text).ok()?.map(|byte| byte.to_ascii_lowercase())))
    }

    pub fn as_bytes(&self) -> &[u8] {
        &self.0
    }
}

impl From<Digest> for Bytes {
    fn from(digest: Digest) -> Self {
        Self::copy_from_slice(&digest.0)
    }
}

bitflags::bitflags! {
    /// What a script or function declares about itself. The values are part of the stored format.
    #[derive(Clone, Copy, Default, PartialEq, Eq)]
    pub struct Flags: u8 {
        const NO_WRITES = 1;
        const ALLOW_OOM = 1 << 1;
        const ALLOW_STALE = 1 << 2;
        const NO_CLUSTER = 1 << 3;
        const ALLOW_CROSS_SLOT_KEYS = 1 << 4;
    }
}

impl Flags {
    /// As scripts spell them.
    pub fn words(self) -> impl Iterator<Item = String> {
        self.iter_names().map(|(name, _)| name.to_lowercase().replace('_', "-"))
    }

    pub(crate) fn from_word(word: &[u8]) -> Option<Self> {
        Self::all().iter().find(|flag| flag.words().any(|own| own.as_bytes() == word))
    }
}

/// Lua to compile.
pub(crate) struct Code {
    pub digest: Digest,
    /// It keeps the line break of a shebang, so that line numbers are right.
    pub text: Bytes,
}

/// What EVAL runs.
pub struct Script {
    /// `None` without a shebang.
    pub flags: Option<Flags>,
    pub(crate) code: Code,
}

impl Script {
    /// `digest` must be that of `text`.
    pub fn parse(digest: Digest, text: &Bytes) -> Result<Self> {
        if !text.starts_with(b"#!") {
            return Ok(Self { flags: None, code: Code { digest, text: text.clone() } });
        }
        let end = line_end(text).ok_or_else(|| Error::raised(&[b"Invalid script shebang"]))?;
        let words = rutile_resp::split_line(&text[..end]).unwrap_or_default();
        let Some((engine, options)) = words.split_first() else {
            return Err(Error::raised(&[b"Invalid engine in script shebang"]));
        };
        if engine != "#!lua" {
            return Err(Error::raised(&[b"Unexpected engine in script shebang: ", engine]));
        }
        let mut flags = Flags::empty();
        for option in options {
            let Some(list) = option.strip_prefix(b"flags=") else {
                return Err(Error::raised(&[b"Unknown lua shebang option: ", option]));
            };
            for word in list.split(|byte| *byte == b',').filter(|_| !list.is_empty()) {
                flags |= Flags::from_word(word).ok_or_else(|| {
                    Error::raised(&[b"Unexpected flag in script shebang: ", word])
                })?;
            }
        }
        Ok(Self { flags: Some(flags), code: Code { digest, text: text.slice(end..) } })
    }

    pub fn digest(&self) -> Digest {
        self.code.digest
    }
}

/// Code that registers functions.
pub struct Library {
    pub name: Bytes,
    /// As it was loaded, with its shebang.
    pub text: Bytes,
    pub(crate) code: Code,
}

impl Library {
    pub fn parse(text: Bytes) -> Result<Self> {
        let fail = |parts: &[&[u8]]| Err(Error::raised(parts));
        if !text.starts_with(b"#!") {
            return fail(&[b"Missing library metadata"]);
        }
        let end = line_end(&text).unwrap_or(0);
        let words = rutile_resp::split_line(&text[..end]).unwrap_or_default();
        let Some((engine, options)) = words.split_first() else {
            return fail(&[b"Invalid library metadata"]);
        };
        let mut name = None;
        for option in options {
            if !option.get(..5).is_some_and(|start| start.eq_ignore_ascii_case(b"name=")) {
                return fail(&[b"Invalid metadata value given: ", option]);
            }
            if name.replace(option.slice(5..)).is_some() {
                return fail(&[b"Invalid metadata value, name argument was given multiple times"]);
            }
        }
        let Some(name) = name else { return fail(&[b"Library name was not given"]) };
        if !is_name(&name) {
            return fail(&[BAD_NAME]);
        }
        if !engine.eq_ignore_ascii_case(b"#!lua") {
            return fail(&[b"Engine '", engine.get(2..).unwrap_or_default(), b"' not found"]);
        }
        Ok(Self { name, code: Code { digest: Digest::of(&text), text: text.slice(end..) }, text })
    }
}

fn line_end(text: &[u8]) -> Option<usize> {
    memchr::memchr(b'\n', until_zero(text))
}

pub(crate) fn is_name(name: &[u8]) -> bool {
    !name.is_empty() && name.iter().all(|byte| byte.is_ascii_alphanumeric() || *byte == b'_')
}

/// What C sees of a string.
pub(crate) fn until_zero(text: &[u8]) -> &[u8] {
    &text[..memchr::memchr(0, text).unwrap_or(text.len())]
}
