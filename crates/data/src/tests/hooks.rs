//! Triggers, and the accesses that client-side caching hears of.

use std::time::Duration;

use bytes::Bytes;

use super::{Bench, set};
use crate::keyspace::hooks::{HookRegistry, Trigger};
use crate::keyspace::staging;
use crate::types::string;
use crate::*;

fn changed(key: &str, by: Option<u64>) -> KeyAccess {
    KeyAccess::Changed { key: key.to_owned().into(), by }
}

fn read(key: impl Into<Bytes>) -> KeyAccess {
    KeyAccess::Read { key: key.into(), client: 1, since: 0 }
}

/// What `work` notes when client 7 runs it.
fn accesses<T>(bench: &Bench, work: impl FnOnce(&mut Txn) -> Result<T>) -> Vec<KeyAccess> {
    bench.run(|txn| {
        txn.events.want_changed_keys(true);
        txn.events.clear();
        txn.events.client = 7;
        work(txn)?;
        assert_eq!(txn.events.has_announcements(), !txn.events.accesses().is_empty());
        Ok(txn.events.accesses().to_vec())
    })
}

#[test]
fn a_trigger_runs_for_each_stored_or_removed_key_and_for_a_swap() {
    fn log(txn: &mut Txn, line: String) -> Result<()> {
        txn.events.publish(Message {
            is_sharded: false,
            slot: None,
            channel: "".into(),
            payload: line.into(),
        });
        Ok(())
    }
    static LOGGING: HookRegistry = HookRegistry {
        object_bytes: crate::types::size::object_bytes,
        log_key: crate::system::logged_keys::log_key,
        changed_settings: crate::system::logged_settings::changed_settings,
        types: &[&string::TYPE],
        triggers: &[&Trigger {
            on_key: |txn, entry, change| {
                assert!(entry.exists());
                let line = format!("{change:?} {}", entry.db_and_name(txn)?.1.escape_ascii());
                log(txn, line)
            },
            on_swap: |txn, first, second| log(txn, format!("swap {first} {second}")),
        }],
    };
    let lines: Vec<Bytes> = Bench::new().run_with(&LOGGING, |txn| {
        set(txn, "a", None)?;
        let mut target = Entry::open(txn, 0, &"b".into())?;
        Entry::open(txn, 0, &"a".into())?.move_to(txn, &mut target)?;
        target.delete(txn)?;
        target.delete(txn)?;
        keyspace::swap(txn, 0, 1)?;
        Ok(txn.events.messages().iter().map(|message| message.payload.clone()).collect())
    });
    assert_eq!(lines, ["Stored a", "Removing a", "Stored b", "Removing b", "swap 0 1"]);
}

#[test]
fn only_changes_that_clients_can_see_are_noted() {
    let bench = Bench::new();
    assert!(bench.run(|txn| set(txn, "a", None).map(|()| txn.events.accesses().is_empty())));
    let renamed = accesses(&bench, |txn| {
        let mut target = Entry::open(txn, 0, &"b".into())?;
        Entry::open(txn, 0, &"a".into())?.move_to(txn, &mut target)
    });
    assert_eq!(renamed, [changed("a", Some(7)), changed("b", Some(7))]);
    let unseen = accesses(&bench, |txn| {
        Watch::start(txn, 0, &"missing".into())?;
        Entry::open(txn, 0, &"missing".into())?.delete(txn)?;
        Entry::open(txn, 0, &"b".into())?.recode(txn, RedisEncoding::Embstr)?;
        let mut table = SystemTable::OPTIONS.open(txn)?;
        table.set(txn, "f".into(), "v".into(), None)?;
        table.save(txn)?;
        let staged = staging::ensure_staged(txn, 0)?;
        Str::open(txn, staged, &"a".into())?.set(txn, "v".into(), RedisEncoding::Raw)
    });
    assert_eq!(unseen, []);
    assert_eq!(accesses(&bench, |txn| keyspace::flush(txn, Some(5))), [KeyAccess::Flushed]);
    assert_eq!(accesses(&bench, |txn| keyspace::swap(txn, 0, 1)), [KeyAccess::Flushed]);
}

#[test]
fn expiry_is_no_clients_change_and_long_names_are_given_whole() {
    let (bench, long) = (Bench::new(), "k".repeat(600));
    bench.run(|txn| {
        let now = Some(txn.now_ms());
        let mut entry = Entry::open(txn, 0, &long.clone().into())?;
        Str::replace(txn, &mut entry, "v".into(), RedisEncoding::Raw, now)?;
        set(txn, "prolonged", now)?;
        set(txn, "prolonged", now.map(|now| now + 100))?;
        let mut hash = Hash::open(txn, 0, &"h".into())?;
        hash.set(txn, "brief".into(), "v".into(), now)?;
        hash.set(txn, "lasting".into(), "v".into(), None)?;
        hash.save(txn)
    });
    bench.clock.advance(Duration::from_millis(1));
    let deleted = accesses(&bench, |txn| Entry::open(txn, 0, &"h".into())?.delete(txn));
    assert_eq!(deleted, [changed("h", None), changed("h", Some(7))]);
    let swept = accesses(&bench, |txn| sweep::Sweeper::default().look(txn)?.0.run(txn));
    assert_eq!(swept, [changed(&long, None)]);
}

#[test]
fn a_rollback_keeps_reads_and_repeats_are_dropped() {
    let noted = accesses(&Bench::new(), |txn| {
        set(txn, "kept", None)?;
        set(txn, "kept", None)?;
        txn.savepoint();
        set(txn, "undone", None)?;
        txn.events.note_access(read("r"));
        keyspace::flush(txn, None)?;
        txn.roll_back();
        set(txn, "later", None)
    });
    assert_eq!(noted, [changed("kept", Some(7)), read("r"), changed("later", Some(7))]);
}

#[test]
fn too_many_accesses_end_in_a_flush_that_survives_a_rollback() {
    for (key_bytes, kept) in [(1, 1_000_000), (1 << 20, 64)] {
        let keys = [0, 1].map(|byte| Bytes::from(vec![byte; key_bytes]));
        let mut events = Events::default();
        keys.iter().cycle().take(kept).for_each(|key| events.note_access(read(key.clone())));
        assert_eq!(events.accesses().last(), Some(&read(keys[1].clone())));
        keys.iter().for_each(|key| events.note_access(read(key.clone())));
        events.roll_back();
        assert_eq!(events.accesses()[kept..], [KeyAccess::Flushed]);
        events.clear();
        events.note_access(read("r"));
        assert_eq!(events.accesses(), [read("r")]);
    }
}
