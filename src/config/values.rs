//! The kinds of value that options take. A refusal is worded as Redis words it.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::ops::RangeInclusive;

/// The limit of most of Redis's integer options.
pub const MAX_INTEGER: u64 = i32::MAX as u64;

pub type Parsed<T> = Result<T, String>;
pub type Choices<'a, T> = &'a [(&'static str, T)];

pub fn integer<T: TryFrom<u64>>(text: &str, range: RangeInclusive<u64>) -> Parsed<T> {
    let value = rutile_resp::parse_int(text.as_bytes())
        .ok_or("argument couldn't be parsed into an integer")?;
    within(value.try_into().ok(), range)
}

pub fn port(text: &str) -> Parsed<u16> {
    integer(text, 0..=65_535)
}

/// A number of bytes. `k`, `m` and `g` count in thousands, and `kb`, `mb` and `gb` in 1024s.
pub fn size(text: &str, range: RangeInclusive<u64>) -> Parsed<u64> {
    const UNITS: Choices<u64> = &[
        ("", 1),
        ("b", 1),
        ("k", 1_000),
        ("kb", 1 << 10),
        ("m", 1_000_000),
        ("mb", 1 << 20),
        ("g", 1_000_000_000),
        ("gb", 1 << 30),
    ];
    let digits = text.trim_end_matches(|c: char| c.is_ascii_alphabetic());
    match (digits.parse::<u64>(), choice(&text[digits.len()..], UNITS)) {
        (Ok(number), Ok(unit)) => within(number.checked_mul(unit), range),
        _ => Err("argument must be a memory value".into()),
    }
}

fn within<T: TryFrom<u64>>(value: Option<u64>, range: RangeInclusive<u64>) -> Parsed<T> {
    let value = value.filter(|value| range.contains(value)).and_then(|value| value.try_into().ok());
    value.ok_or_else(|| {
        format!("argument must be between {} and {} inclusive", range.start(), range.end())
    })
}

pub fn choice<T: Copy>(text: &str, choices: Choices<T>) -> Parsed<T> {
    let found = choices.iter().find(|(name, _)| name.eq_ignore_ascii_case(text));
    found.map(|(_, value)| *value).ok_or_else(|| {
        let names: Vec<_> = choices.iter().map(|(name, _)| *name).collect();
        format!("argument(s) must be one of the following: {}", names.join(", "))
    })
}

pub fn name_of<T: PartialEq>(value: T, choices: Choices<T>) -> String {
    choices.iter().filter(|(_, other)| *other == value).map(|(name, _)| *name).take(1).collect()
}

pub const YES_NO: Choices<bool> = &[("yes", true), ("no", false)];

pub fn yes_no(text: &str) -> Parsed<bool> {
    choice(text, YES_NO).map_err(|_| "argument must be 'yes' or 'no'".into())
}

pub fn path(text: &str) -> Parsed<String> {
    if text.contains('\0') {
        Err("a path cannot contain a zero byte".into())
    } else {
        Ok(text.into())
    }
}

const MAX_IDENTIFIER_BYTES: usize = 64;

pub fn text(text: &str) -> Parsed<String> {
    Ok(text.into())
}

/// The name of a file in `dir`.
pub fn file_name(text: &str) -> Parsed<String> {
    match text {
        _ if crate::folder::OWN_NAMES.contains(&text) => Err("Rutile uses that name".into()),
        _ if matches!(text, "" | "." | "..") || text.contains(['/', '\\', '\0']) => {
            Err("it can't be a path, just a filename".into())
        }
        _ => Ok(text.into()),
    }
}

/// `host port`, or `no one`.
pub fn master(text: &str) -> Parsed<Option<(String, u16)>> {
    match text.split_whitespace().collect::<Vec<_>>()[..] {
        [] => Ok(None),
        [no, one] if no.eq_ignore_ascii_case("no") && one.eq_ignore_ascii_case("one") => Ok(None),
        [host, port] => integer(port, 1..=65_535).map(|port| Some((host.into(), port))),
        _ => Err("it takes a host and a port, with a space between them".into()),
    }
}

pub fn identifier(text: &str) -> Parsed<String> {
    let is_plain = text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._-".contains(&byte));
    let fits = is_plain && (1..=MAX_IDENTIFIER_BYTES).contains(&text.len());
    fits.then(|| text.into())
        .ok_or(format!("it must be 1 to {MAX_IDENTIFIER_BYTES} letters, digits, `.`, `_` or `-`"))
}

/// An address with a login is refused without being quoted, since that may hold a password.
fn without_login(text: &str) -> Parsed<&str> {
    if text.contains('@') { Err("an address takes no user or password".into()) } else { Ok(text) }
}

/// Addresses with commas or spaces between them. PD's own tools print them as URLs.
pub fn endpoints(text: &str) -> Parsed<Vec<String>> {
    let endpoint = |word: &str| {
        let bare = word.trim_start_matches("http://").trim_end_matches('/');
        let is_valid = bare.rsplit_once(':').is_some_and(|(host, port)| {
            !host.is_empty() && !host.contains('/') && port.parse::<u16>().is_ok()
        });
        is_valid.then(|| bare.into()).ok_or_else(|| format!("{word:?} is not host:port"))
    };
    without_login(text)?.split([',', ' ']).filter(|word| !word.is_empty()).map(endpoint).collect()
}

/// An address to listen on.
#[derive(Clone, Copy, Debug)]
pub struct Bind {
    pub ip: IpAddr,
    /// Skipped if the machine does not have it.
    pub optional: bool,
}

impl Bind {
    pub const LOOPBACK: [Self; 2] = [
        Self { ip: IpAddr::V4(Ipv4Addr::LOCALHOST), optional: false },
        Self { ip: IpAddr::V6(Ipv6Addr::LOCALHOST), optional: true },
    ];

    pub fn parse(word: &str) -> Parsed<Self> {
        let ip = match without_login(word)?.trim_start_matches('-') {
            "*" => Ipv4Addr::UNSPECIFIED.into(),
            "::*" => Ipv6Addr::UNSPECIFIED.into(),
            "localhost" => Ipv4Addr::LOCALHOST.into(),
            text => text.parse().map_err(|_| format!("{text:?} is not an IP address"))?,
        };
        Ok(Self { ip, optional: word.starts_with('-') })
    }
}

impl fmt::Display for Bind {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}{}", if self.optional { "-" } else { "" }, self.ip)
    }
}
