//! Commands that clients cannot send here, in which Redis 8 and Valkey 9 pass on older ones.

use crate::families::prelude::*;

/// HINCRBYFLOAT arrives as this, so that the field keeps its expiry.
static HSETEX: Command = Command::write("hsetex", -6, hsetex).keys(&[Keys::At(1, UPDATE)]);

pub fn find(words: &[Bytes]) -> Option<&'static Command> {
    words.first()?.eq_ignore_ascii_case(b"hsetex").then_some(&HSETEX)
}

fn hsetex(call: &mut Call, args: &mut Args) -> Result<Reply> {
    let key = args.bytes()?;
    let (mut expires_at, mut keeps_expiry, mut words) = (None, false, &[][..]);
    while let Some(option) = args.word() {
        match &*option {
            // The master has found the condition to hold, or it would have sent nothing.
            b"nx" | b"xx" | b"fnx" | b"fxx" => {}
            b"keepttl" => keeps_expiry = true,
            b"pxat" => expires_at = Some(args.at_least(0, Error::SYNTAX)?),
            b"fields" => {
                let count = args.at_least(1, Error::SYNTAX)?;
                words = args.several(count.saturating_mul(2)).ok_or(Error::SYNTAX)?;
            }
            _ => return Err(Error::SYNTAX),
        }
    }
    let (pairs @ [_, ..], _) = words.as_chunks::<2>() else { return Err(Error::SYNTAX) };
    let mut hash = call.hash(key)?;
    hash.prefetch(call.txn, pairs.iter().map(|[field, _]| field))?;
    for [field, value] in pairs {
        let expires_at = match keeps_expiry {
            true => {
                hash.field_len_and_expiry(call.txn, field)?.and_then(|(_, expires_at)| expires_at)
            }
            false => expires_at,
        };
        hash.set(call.txn, field.clone(), value.clone(), expires_at)?;
    }
    if expires_at.is_some() {
        hash.recode_for_expiries(call.txn)?;
    }
    hash.save(call.txn)?;
    call.notify(EventClass::HASH, "hset", key);
    Ok(Reply::OK)
}
