//! Hands the notes that commands leave to MONITOR, SLOWLOG, LATENCY and ACL LOG.

use std::collections::BTreeMap;
use std::fmt::Write;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use bytes::Bytes;
use parking_lot::RwLock;
use rutile_commands::{Flags, numbered_commands};
use rutile_data::{Note, Noted};

use super::statistics::Count;
use crate::client::{Client, ClientView, Push};
use crate::state::State;

#[derive(Default)]
pub struct Monitors(RwLock<BTreeMap<u64, Arc<Client>>>);

impl State {
    pub fn set_monitor(&self, client: &Arc<Client>, is_monitor: bool) {
        let mut monitors = self.monitors.0.write();
        let was_monitor = match is_monitor {
            true => monitors.insert(client.id, client.clone()),
            false => monitors.remove(&client.id),
        };
        drop(monitors);
        if was_monitor.is_some() != is_monitor {
            self.choose_notes();
        }
    }

    /// Has commands leave a note only if something here will want it, and the same for their latencies.
    pub fn choose_notes(&self) {
        let options = self.config.read().diagnostics;
        self.statistics.set_latency_tracking(options.tracks_latency);
        // The lock is held until the choice is stored, so that two threads do not undo each other's
        // choice.
        let monitors = self.monitors.0.write();
        let for_all = (!monitors.is_empty() || self.hot_keys.is_active()).then_some(Duration::ZERO);
        let least =
            [for_all, options.slow_from(), options.spike_from()].into_iter().flatten().min();
        let nanos = least.and_then(|least| least.as_nanos().try_into().ok());
        self.shared.noted_from_nanos.store(nanos.unwrap_or(u64::MAX), Relaxed);
    }

    pub fn note_commit(&self, time: Duration) {
        if self.config.read().diagnostics.spike_from().is_some_and(|least| time >= least) {
            self.diagnostics.add_spike("commit", time, self.clock.now());
        }
    }

    pub fn take_note(&self, note: &Note) {
        let (options, now) = (self.config.read().diagnostics, self.clock.now());
        let client =
            || self.clients.get(note.client).map(|client| client.view(self.clock.now_ms()));
        let (command, words, db, in_script, time) = match &note.what {
            Noted::Refusal { reason, context, user, object, command } => {
                let count = match *reason {
                    "auth" => Count::DeniedLogins,
                    "key" => Count::DeniedKeys,
                    "channel" => Count::DeniedChannels,
                    _ => Count::DeniedCommands,
                };
                self.statistics.count(count, 1);
                let subject = (*reason, *context, object.clone(), user.clone());
                // The connection may not have published this command yet, or may be past it.
                let command = command.map(|id| numbered_commands()[usize::from(id)]);
                let client =
                    client().map(|view| ClientView { command: command.or(view.command), ..view });
                return self.acl_log.add(
                    subject,
                    client.as_ref(),
                    self.clock.now_ms(),
                    options.refusals_kept,
                );
            }
            Noted::Run { command, words, db, in_script, time, .. } => {
                (numbered_commands()[usize::from(*command)], words, db, *in_script, *time)
            }
        };
        // MULTI and EXEC have no time of their own.
        let is_timed = !in_script && !matches!(command.name, "multi" | "exec");
        if is_timed && options.slow_from().is_some_and(|least| time >= least) {
            self.diagnostics.add_slow(command.name, words, time, client().as_ref(), now, options);
        }
        if is_timed && options.spike_from().is_some_and(|least| time >= least) {
            let event =
                if command.flags.contains(Flags::FAST) { "fast-command" } else { "command" };
            self.diagnostics.add_spike(event, time, now);
        }
        let monitors: Vec<_> = self.monitors.0.read().values().cloned().collect();
        if monitors.is_empty() || command.flags.contains(Flags::ADMIN) {
            return;
        }
        let client = client();
        let source = if in_script {
            "lua"
        } else {
            client.as_ref().map_or("unknown", |client| &client.address)
        };
        let mut line = format!("{}.{:06} [{db} {source}]", now.as_secs(), now.subsec_micros());
        words.iter().for_each(|word| add_quoted(&mut line, word));
        let (line, limit) = (Bytes::from(line), self.config.read().output_limits.of(true));
        for monitor in monitors {
            if !monitor.post(Push::Line(line.clone()), limit) {
                self.drop_for_output(&monitor);
            }
        }
    }
}

/// In the form that `redis-cli` reads back.
fn add_quoted(line: &mut String, word: &[u8]) {
    line.push_str(" \"");
    for byte in word {
        // Writing to a string cannot fail.
        let _ = match byte {
            b'\'' => write!(line, "'"),
            7 => write!(line, "\\a"),
            8 => write!(line, "\\b"),
            _ => write!(line, "{}", byte.escape_ascii()),
        };
    }
    line.push('"');
}
