//! Reading or storing a hash's fields, and in the same step deleting them or changing their expiry.

use rutile_data::Hash;

use super::hash_expiry::{
    MISSING_FIELDS, REPEATED_FIELDS, counted, deadline, fields, unknown_argument,
};
use super::prelude::*;
use super::timing::Timing;

pub const FAMILY: Family =
    Family { group: "hash", categories: Categories::HASH, commands: COMMANDS };

const COMMANDS: &[Command] = &[
    Command::write("hgetdel", -5, hgetdel).keys(&[Keys::At(1, READ_DELETE)]).flags(FAST)
        .about("key FIELDS numfields field [field ...]", "Reads fields and deletes them."),
    Command::write("hgetex", -5, hgetex).keys(&[Keys::At(1, READ_UPDATE)]).flags(FAST)
        .about("key [EX seconds | PX milliseconds | EXAT unix-time-seconds | PXAT unix-time-milliseconds | PERSIST] FIELDS numfields field [field ...]", "Reads fields and changes their expiry."),
    Command::write("hsetex", -6, hsetex).keys(&[Keys::At(1, UPDATE)]).flags(GROWS_FAST)
        .about("key [FNX | FXX] [EX seconds | PX milliseconds | EXAT unix-time-seconds | PXAT unix-time-milliseconds | KEEPTTL] FIELDS numfields field value [field value ...]", "Stores fields with one expiry, or none if a field fails the condition."),
];

#[derive(Clone, Copy, PartialEq, Eq)]
enum Expiry {
    Absent,
    /// KEEPTTL or PERSIST.
    Keyword,
    At(u64),
    /// A time that has passed, so that the fields are deleted.
    Past,
}

/// All that follows the key of HGETEX or HSETEX, in any order.
struct Options<'a> {
    /// Names, or for HSETEX names and values in turn.
    fields: &'a [Bytes],
    expiry: Expiry,
    /// FXX or FNX.
    must_exist: Option<bool>,
}

impl<'a> Options<'a> {
    fn parse(call: &Call, args: &mut Args<'a>, stores: bool) -> Result<Self> {
        let (keyword, width) = if stores { ("KEEPTTL", 2) } else { ("PERSIST", 1) };
        let (mut fields, mut expiry, mut must_exist) = (None, Expiry::Absent, None);
        while let Some(text) = args.optional() {
            let word = Word::new(text);
            let timing = Timing::of_option(&word);
            match &*word {
                b"fields" if fields.is_some() => return Err(REPEATED_FIELDS),
                b"fields" if args.is_empty() => return Err(Error::arity(args.command)),
                b"fields" => fields = Some(counted(args, width, "invalid number of fields")?),
                // A master has found its condition to hold, or it would have sent nothing. NX and
                // XX, which concern the key, are Valkey's.
                b"nx" | b"xx" | b"fnx" | b"fxx" if call.txn.is_verbatim() => {}
                b"fnx" | b"fxx" if stores => {
                    if must_exist.replace(*word == *b"fxx").is_some() {
                        return Err(Error::other(
                            "Only one of FXX or FNX arguments can be specified",
                        ));
                    }
                }
                _ if timing.is_none() && !text.eq_ignore_ascii_case(keyword.as_bytes()) => {
                    return Err(unknown_argument(text));
                }
                _ if expiry != Expiry::Absent => {
                    return Err(Error::other(format_args!(
                        "Only one of EX, PX, EXAT, PXAT or {keyword} arguments can be specified"
                    )));
                }
                _ => expiry = timing.map_or(Ok(Expiry::Keyword), |it| time(call, args, it))?,
            }
        }
        Ok(Self { fields: fields.ok_or(MISSING_FIELDS)?, expiry, must_exist })
    }
}

fn time(call: &Call, args: &mut Args, timing: Timing) -> Result<Expiry> {
    if args.is_empty() {
        return Err(Error::other("missing expire time"));
    }
    let at = deadline(call, args, timing)? as u64;
    Ok(if at <= call.txn.expiry_horizon() { Expiry::Past } else { Expiry::At(at) })
}

fn expiry_of(call: &mut Call, hash: &Hash, field: &[u8]) -> Result<Option<u64>> {
    Ok(hash.field_len_and_expiry(call.txn, field)?.and_then(|(_, expires_at)| expires_at))
}

fn hgetdel(call: &mut Call, args: &mut Args) -> Result<Reply> {
    let key = args.bytes()?;
    let hash = call.hash(key)?;
    read_and_change(call, key, hash, fields(args)?, Expiry::Past)
}

fn hgetex(call: &mut Call, args: &mut Args) -> Result<Reply> {
    let key = args.bytes()?;
    let mut hash = call.hash(key)?;
    let Options { fields, expiry, .. } = Options::parse(call, args, false)?;
    if expiry != Expiry::Absent {
        hash.recode_for_expiries(call.txn)?;
    }
    read_and_change(call, key, hash, fields, expiry)
}

fn read_and_change(
    call: &mut Call,
    key: &Bytes,
    mut hash: Hash,
    fields: &[Bytes],
    expiry: Expiry,
) -> Result<Reply> {
    hash.prefetch(call.txn, fields)?;
    let (mut values, mut changed) = (Vec::with_capacity(fields.len()), Vec::new());
    for field in fields {
        let value = hash.get(call.txn, field)?;
        match expiry {
            _ if value.is_none() => {}
            Expiry::Keyword if expiry_of(call, &hash, field)?.is_some() => {
                hash.set_expiry(call.txn, field, None)?;
                changed.push(field);
            }
            Expiry::At(at) => {
                hash.set_expiry(call.txn, field, Some(at))?;
                changed.push(field);
            }
            Expiry::Past => {
                hash.remove(call.txn, field)?;
                changed.push(field);
            }
            Expiry::Absent | Expiry::Keyword => {}
        }
        values.push(value);
    }
    hash.save(call.txn)?;
    match expiry {
        Expiry::Past => call.notify_fields_removed(key, changed, hash.is_empty()),
        Expiry::At(_) => call.notify_fields("hexpire", key, changed),
        Expiry::Absent | Expiry::Keyword => call.notify_fields("hpersist", key, changed),
    }
    Ok(Reply::array(values))
}

fn hsetex(call: &mut Call, args: &mut Args) -> Result<Reply> {
    let key = args.bytes()?;
    let Options { fields, expiry, must_exist } = Options::parse(call, args, true)?;
    let (mut hash, pairs) = (call.hash(key)?, fields.as_chunks().0);
    hash.prefetch(call.txn, pairs.iter().map(|[field, _]| field))?;
    if let Some(must_exist) = must_exist {
        for [field, _] in pairs {
            if hash.field_len_and_expiry(call.txn, field)?.is_some() != must_exist {
                return Ok(false.into());
            }
        }
    }
    let mut is_missing = hash.is_empty();
    for [field, value] in pairs {
        let expires_at = match expiry {
            Expiry::At(at) => Some(at),
            Expiry::Keyword => expiry_of(call, &hash, field)?,
            Expiry::Absent | Expiry::Past => None,
        };
        hash.set(call.txn, field.clone(), value.clone(), expires_at)?;
        if expiry == Expiry::Past {
            // A missing key comes and goes, which WATCH and subscribers notice.
            if std::mem::take(&mut is_missing) {
                hash.save(call.txn)?;
            }
            hash.remove(call.txn, field)?;
        }
    }
    if matches!(expiry, Expiry::At(_) | Expiry::Past) {
        hash.recode_for_expiries(call.txn)?;
    }
    hash.save(call.txn)?;
    let names = || pairs.iter().map(|[field, _]| field);
    call.notify_fields("hset", key, names());
    match expiry {
        Expiry::At(_) => call.notify_fields("hexpire", key, names()),
        Expiry::Past => call.notify_fields_removed(key, names(), hash.is_empty()),
        Expiry::Absent | Expiry::Keyword => {}
    }
    Ok(true.into())
}
