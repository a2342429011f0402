//! INCREX: a counter with bounds and an expiry, as rate limiters need.

use rutile_data::{RedisEncoding, Str};
use rutile_resp::{int_bytes, parse_int};

use super::prelude::*;
use super::string::{Expiry, MAX_INTEGER_BYTES, expire_at_birth};
use super::timing::Timing;
use crate::args::int;
use crate::long_double::{LongDouble, MAX_TEXT_BYTES};

/// What the two kinds of counter do differently.
trait Number: Copy + PartialOrd {
    const ZERO: Self;
    const EVENT: &str;
    /// Ends the error for an argument that is no such number.
    const INVALID: &str;
    /// For a result that is too far from the old value for their difference to be given.
    const TOO_FAR: Error;

    fn limits() -> (Self, Self);
    fn parse(text: &[u8]) -> Option<Self>;
    /// The value of a string that exists.
    fn read(call: &mut Call, string: &Str) -> Result<Self>;
    fn plus(self, other: Self) -> Option<Self>;
    fn minus(self, other: Self) -> Option<Self>;
    fn stored(self) -> Result<(Bytes, RedisEncoding)>;
    fn reply(self) -> Result<Reply>;

    fn argument(name: &str, text: &[u8]) -> Result<Self> {
        Self::parse(text).ok_or_else(|| Error::other(format_args!("{name} {}", Self::INVALID)))
    }
}

impl Number for i64 {
    const ZERO: Self = 0;
    const EVENT: &str = "incrby";
    const INVALID: &str = "is not an integer or out of range";
    const TOO_FAR: Error = Error::fixed("ERR applied increment would overflow");

    fn limits() -> (Self, Self) {
        (Self::MIN, Self::MAX)
    }

    fn parse(text: &[u8]) -> Option<Self> {
        parse_int(text)
    }

    fn read(call: &mut Call, string: &Str) -> Result<Self> {
        int(&string.read(call.txn, 0..MAX_INTEGER_BYTES + 1)?)
    }

    fn plus(self, other: Self) -> Option<Self> {
        self.checked_add(other)
    }

    fn minus(self, other: Self) -> Option<Self> {
        self.checked_sub(other)
    }

    fn stored(self) -> Result<(Bytes, RedisEncoding)> {
        Ok((int_bytes(self), RedisEncoding::Int))
    }

    fn reply(self) -> Result<Reply> {
        Ok(self.into())
    }
}

impl Number for LongDouble {
    const ZERO: Self = Self::ZERO;
    const EVENT: &str = "incrbyfloat";
    const INVALID: &str = "is not a valid float";
    const TOO_FAR: Error = Error::fixed("ERR applied increment would be Infinity");

    fn limits() -> (Self, Self) {
        Self::limits()
    }

    fn parse(text: &[u8]) -> Option<Self> {
        Self::parse(text)
    }

    fn read(call: &mut Call, string: &Str) -> Result<Self> {
        let text = string.read(call.txn, 0..MAX_TEXT_BYTES + 1)?;
        let value = Self::parse(&text).ok_or(Error::NOT_FLOAT)?;
        value.is_finite().then_some(value).ok_or(Error::fixed("ERR value cannot be Infinity"))
    }

    fn plus(self, other: Self) -> Option<Self> {
        self.checked_add(other)
    }

    fn minus(self, other: Self) -> Option<Self> {
        self.checked_sub(other)
    }

    fn stored(self) -> Result<(Bytes, RedisEncoding)> {
        let text = self.text().ok_or(Error::NOT_FINITE)?;
        let encoding = RedisEncoding::of_text(&text);
        Ok((text, encoding))
    }

    fn reply(self) -> Result<Reply> {
        self.text().map(Reply::Decimal).ok_or(Error::NOT_FINITE)
    }
}

enum Increment {
    Integer(i64),
    Float(LongDouble),
}

#[derive(Default)]
struct Options<'a> {
    /// The bounds stay text until the kind of number is known.
    lower: Option<&'a Bytes>,
    upper: Option<&'a Bytes>,
    /// A result beyond a bound becomes that bound. Otherwise it changes nothing.
    saturates: bool,
    expiry: Expiry<'a>,
    /// ENX: a key that has an expiry keeps it.
    keeps_expiry: bool,
}

pub fn increx(call: &mut Call, args: &mut Args) -> Result<Reply> {
    let (key, mut options, mut increment) = (args.bytes()?, Options::default(), None);
    while let Some(word) = args.word() {
        match (&*word, options.expiry) {
            (b"byint", _) if increment.is_none() => {
                increment = Some(Increment::Integer(i64::argument("Increment", args.bytes()?)?));
            }
            (b"byfloat", _) if increment.is_none() => {
                let amount = LongDouble::argument("Increment", args.bytes()?)?;
                if !amount.is_finite() {
                    return Err(Error::other("BYFLOAT increment cannot be Infinity"));
                }
                increment = Some(Increment::Float(amount));
            }
            (b"lbound", _) if options.lower.is_none() => options.lower = Some(args.bytes()?),
            (b"ubound", _) if options.upper.is_none() => options.upper = Some(args.bytes()?),
            (b"saturate", _) if !options.saturates => options.saturates = true,
            (b"enx", Expiry::Absent | Expiry::Time(..)) if !options.keeps_expiry => {
                options.keeps_expiry = true;
            }
            (b"persist", Expiry::Absent) if !options.keeps_expiry => {
                options.expiry = Expiry::Keyword;
            }
            (other, Expiry::Absent) => {
                let timing = Timing::of_option(other).ok_or(Error::SYNTAX)?;
                options.expiry = Expiry::Time(timing, args.bytes()?);
            }
            _ => return Err(Error::SYNTAX),
        }
    }
    match increment.unwrap_or(Increment::Integer(1)) {
        Increment::Integer(amount) => add(call, key, amount, &options),
        Increment::Float(amount) => add(call, key, amount, &options),
    }
}

fn add<N: Number>(call: &mut Call, key: &Bytes, amount: N, options: &Options) -> Result<Reply> {
    let (lowest, highest) = N::limits();
    let lower = options.lower.map_or(Ok(lowest), |text| N::argument("LBOUND", text))?;
    let upper = options.upper.map_or(Ok(highest), |text| N::argument("UBOUND", text))?;
    if lower > upper {
        return Err(Error::other("LBOUND can't be greater than UBOUND"));
    }
    if options.keeps_expiry && matches!(options.expiry, Expiry::Absent) {
        return Err(Error::other("ENX flag requires an expiration"));
    }
    let deadline = options.expiry.deadline(call, "increx")?;

    let mut string = call.string(key)?;
    let old = if string.entry.exists() { N::read(call, &string)? } else { N::ZERO };
    let new = match old.plus(amount) {
        Some(sum) if (lower..=upper).contains(&sum) => sum,
        _ if !options.saturates => return Ok(Reply::array([old.reply()?, N::ZERO.reply()?])),
        Some(sum) if sum > upper => upper,
        None if amount >= N::ZERO => upper,
        _ => lower,
    };
    let applied = new.minus(old).ok_or(N::TOO_FAR)?;
    let reply = Reply::array([new.reply()?, applied.reply()?]);

    let old_expiry = string.entry.expires_at();
    let deadline = deadline.filter(|_| !options.keeps_expiry || old_expiry.is_none());
    if expire_at_birth(call, key, &mut string.entry, deadline)? {
        return Ok(reply);
    }
    let persists = matches!(options.expiry, Expiry::Keyword);
    let expires_at = if persists { None } else { deadline.or(old_expiry) };
    let (text, encoding) = new.stored()?;
    Str::replace(call.txn, &mut string.entry, text, encoding, expires_at)?;
    call.notify(EventClass::STRING, N::EVENT, key);
    if deadline.is_some() {
        call.notify(EventClass::GENERIC, "expire", key);
    } else if persists && old_expiry.is_some() {
        call.notify(EventClass::GENERIC, "persist", key);
    }
    Ok(reply)
}
