//! The format record, and data that a later release has written.

use std::time::Duration;

use bytes::Bytes;
use rutile_kv::memory::{Fault, Memory};
use rutile_kv::{Clock, Store, WriteBatch};

use super::{Bench, set};
use crate::encoding::format::{Feature, Format};
use crate::encoding::layout;
use crate::encoding::meta::Value;
use crate::keyspace::blob::Blob;
use crate::keyspace::hooks::{DataType, HookRegistry};
use crate::types::string;
use crate::*;

const VECTOR: Kind = Kind(15);

/// A later release, which has one type.
static LATER: HookRegistry = HookRegistry {
    object_bytes: crate::types::size::object_bytes,
    log_key: crate::system::logged_keys::log_key,
    changed_settings: crate::system::logged_settings::changed_settings,
    types: &[&DataType {
        kind: VECTOR,
        name: "vector",
        feature: Some("vectors"),
        member_expiry: None,
        ..string::TYPE
    }],
    triggers: &[],
};

/// Has the later release store a key with an object. The times are from now.
fn store_vector(bench: &Bench, name: &'static str, life_ms: Option<u64>, member_ms: Option<u64>) {
    bench.run_with(&LATER, |txn| {
        let value = Value {
            kind: VECTOR,
            encoding: RedisEncoding::Raw,
            expires_at: life_ms.map(|ms| txn.now_ms() + ms),
            fields_expire_at: member_ms.map(|ms| txn.now_ms() + ms),
            object: Some(Blob::create_object(txn, b"members")?),
            body: Bytes::new(),
        };
        Entry::open(txn, 0, &name.into())?.put(txn, value)
    });
}

fn format_record(bench: &Bench) -> Bytes {
    bench.store.snapshot().unwrap().get(layout::FORMAT).unwrap().unwrap()
}

fn edit_format(bench: &Bench, edit: impl FnOnce(&mut Format)) {
    let mut format = Format::decode(&format_record(bench)).unwrap();
    edit(&mut format);
    let writes = vec![(layout::FORMAT.into(), Some(format.encode()))];
    bench.store.begin(&[]).unwrap().commit(WriteBatch { writes, ..WriteBatch::default() }).unwrap();
}

/// The export is expected to fail for the sake of a key.
fn export(txn: &mut Txn) -> Result<()> {
    match transfer::export(
        txn,
        transfer::Scope::All,
        transfer::FileFormat::default(),
        &[],
        &mut Vec::new(),
        &mut |_| (),
        None,
    ) {
        Err(transfer::TransferError::Txn(error)) => Err(error),
        other => panic!("{:?}", other.map(|progress| progress.keys)),
    }
}

#[test]
fn a_record_without_features_ends_after_its_seed() {
    let record = [&b"rutile\x02\x0bsiphash-1-3"[..], &[7; 16]].concat();
    let format = Format::decode(&record).unwrap();
    assert_eq!((format.seed, format.features.len()), ([7; 16], 0));
    assert_eq!(format.encode(), record);
}

#[test]
fn an_unknown_version_or_database_feature_is_refused_untouched() {
    let refusal = |edit: fn(&mut Format)| {
        let bench = Bench::new();
        edit_format(&bench, edit);
        let commits = bench.store.commits();
        let error = Layout::open_or_initialize(&bench.store).err().unwrap();
        assert_eq!(bench.store.commits(), commits);
        error
    };
    assert!(matches!(refusal(|format| format.version = 3), FormatError::UnknownVersion(3)));
    let error = refusal(|format| format.features.push(Feature { name: "zip".into(), kind: None }));
    assert!(error.to_string().contains("'zip'"), "{error}");
}

#[test]
fn the_seed_in_use_is_the_stored_one_whatever_becomes_of_its_commit() {
    for fault in
        [Fault::Conflict, Fault::Unknown { applied: true }, Fault::Unknown { applied: false }]
    {
        let store = Memory::new(Clock::manual(1));
        store.inject(fault);
        let first = Layout::open_or_initialize(&store).unwrap().store_identity();
        assert_eq!(Layout::open_or_initialize(&store).unwrap().store_identity(), first);
    }
}

#[test]
fn a_feature_is_recorded_once_with_the_first_key_of_its_type() {
    let bench = Bench::new();
    let before = format_record(&bench);
    bench.run(|txn| set(txn, "string", None));
    assert_eq!(format_record(&bench), before);
    for name in ["first", "second"] {
        store_vector(&bench, name, None, None);
        assert_eq!(format_record(&bench), [&before[..], b"\x07vectors\x0f"].concat());
    }
    assert_eq!(
        Layout::open_or_initialize(&bench.store).unwrap().store_identity(),
        bench.layout.store_identity()
    );
}

#[test]
fn a_feature_that_was_rolled_back_is_not_taken_for_recorded() {
    let bench = Bench::new();
    let create = |txn: &mut Txn, name: &'static str| {
        let mut array = array::Array::open(txn, 0, &name.into())?;
        array.set(txn, &[(0, "element".into())])?;
        array.save(txn)
    };
    bench.run(|txn| {
        create(txn, "adds the feature")?;
        create(txn, "finds it")?;
        txn.roll_back();
        create(txn, "must add it again")
    });
    assert!(format_record(&bench).ends_with(b"\x06arrays\x07"));
}

#[test]
fn a_key_of_a_recorded_type_is_unsupported_and_of_any_other_is_damage() {
    let bench = Bench::new();
    store_vector(&bench, "v", None, None);
    let open = |txn: &mut Txn| Entry::open(txn, 0, &"v".into()).map(drop);
    let check = |txn: &mut Txn| audit::check(txn, &mut |_| true);
    bench.run(|txn| {
        for result in [open(txn), export(txn), check(txn).map(drop)] {
            let names_it =
                matches!(&result, Err(Error::Unsupported(text)) if text.contains("'vectors'"));
            assert!(names_it, "{result:?}");
        }
        assert_eq!(keyspace::scan(txn, 0, 0, 10)?.0, [("v".into(), VECTOR)]);
        set(txn, "string", None)
    });
    edit_format(&bench, |format| format.features.clear());
    bench.run(|txn| {
        for result in [open(txn), export(txn), keyspace::scan(txn, 0, 0, 10).map(drop)] {
            assert!(matches!(result, Err(Error::Corrupt(_))), "{result:?}");
        }
        assert_eq!(check(txn)?.problems, ["key \"v\" in database 0: a key has an unknown type"]);
        Ok(())
    });
}

#[test]
fn keys_of_a_later_type_expire_and_are_collected() {
    let bench = Bench::new();
    store_vector(&bench, "expiring", Some(10), None);
    store_vector(&bench, "members expire", Some(100), Some(10));
    store_vector(&bench, "flushed", None, None);
    for (wait_ms, tags) in [(0, "EEMMMOOO"), (11, "EMMOO"), (90, "MO")] {
        bench.clock.advance(Duration::from_millis(wait_ms));
        bench.sweep();
        assert_eq!(bench.record_tags(), tags);
    }
    bench.run(|txn| keyspace::flush(txn, None));
    bench.sweep();
    assert_eq!(bench.record_tags(), "");
}
