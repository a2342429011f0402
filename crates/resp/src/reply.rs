//! Replies, and how each version of the protocol spells them.

use bytes::Bytes;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Protocol {
    #[default]
    Resp2 = 2,
    Resp3 = 3,
}

/// A reply in RESP3's terms. Under RESP2 each kind falls back as it does in Redis.
#[derive(Clone, Debug, PartialEq)]
pub enum Reply {
    Status(Bytes),
    /// The text starts with the error's code, such as `ERR`.
    Error(Bytes),
    Integer(i64),
    /// A bulk string in RESP2.
    Double(f64),
    /// A double whose digits the command has chosen.
    Decimal(Bytes),
    Bulk(Bytes),
    /// Text meant for people, which `redis-cli` prints unquoted.
    Verbatim(Bytes),
    /// Verbatim text in a format that a script has named.
    Formatted([u8; 3], Bytes),
    /// 1 or 0 in RESP2.
    Boolean(bool),
    /// A bulk string in RESP2.
    BigNumber(Bytes),
    Null,
    NullArray,
    Array(Vec<Reply>),
    Set(Vec<Reply>),
    Map(Vec<(Reply, Reply)>),
    /// An array of two-element arrays in RESP3, and one flat array in RESP2.
    Pairs(Vec<(Reply, Reply)>),
    /// Any number of frames that a subscriber gets: pushes in RESP3, and arrays in RESP2.
    Pushes(Vec<Vec<Reply>>),
}

impl Reply {
    pub const OK: Self = Self::status("OK");

    pub const fn status(text: &'static str) -> Self {
        Self::Status(Bytes::from_static(text.as_bytes()))
    }

    pub fn array<T: Into<Self>>(items: impl IntoIterator<Item = T>) -> Self {
        Self::Array(items.into_iter().map(Into::into).collect())
    }

    pub fn map<K: Into<Self>, V: Into<Self>>(pairs: impl IntoIterator<Item = (K, V)>) -> Self {
        Self::Map(pairs.into_iter().map(|(key, value)| (key.into(), value.into())).collect())
    }

    pub fn encode(&self, protocol: Protocol, out: &mut Vec<u8>) {
        let resp3 = protocol == Protocol::Resp3;
        match self {
            Self::Status(text) => line(b'+', text, out),
            Self::Error(text) => line(b'-', text, out),
            Self::Integer(value) => number(b':', *value, out),
            Self::Double(value) => double(*value, resp3, out),
            Self::Decimal(digits) if resp3 => line(b',', digits, out),
            Self::Decimal(digits) => blob(b'$', b"", digits, out),
            Self::Verbatim(text) if resp3 => blob(b'=', b"txt:", text, out),
            Self::Bulk(bytes) | Self::Verbatim(bytes) => blob(b'$', b"", bytes, out),
            Self::Null | Self::NullArray if resp3 => out.extend_from_slice(b"_\r\n"),
            Self::Formatted([a, b, c], text) if resp3 => blob(b'=', &[*a, *b, *c, b':'], text, out),
            Self::BigNumber(digits) if resp3 => line(b'(', digits, out),
            Self::Formatted(_, bytes) | Self::BigNumber(bytes) => blob(b'$', b"", bytes, out),
            Self::Boolean(truth) if resp3 => line(b'#', if *truth { b"t" } else { b"f" }, out),
            Self::Boolean(truth) => number(b':', u8::from(*truth), out),
            Self::Null => out.extend_from_slice(b"$-1\r\n"),
            Self::NullArray => out.extend_from_slice(b"*-1\r\n"),
            Self::Array(items) | Self::Set(items) => {
                let tag = if resp3 && matches!(self, Self::Set(_)) { b'~' } else { b'*' };
                number(tag, items.len(), out);
                items.iter().for_each(|item| item.encode(protocol, out));
            }
            Self::Pushes(pushes) => {
                for items in pushes {
                    number(if resp3 { b'>' } else { b'*' }, items.len(), out);
                    items.iter().for_each(|item| item.encode(protocol, out));
                }
            }
            Self::Map(pairs) | Self::Pairs(pairs) => {
                let nested = resp3 && matches!(self, Self::Pairs(_));
                match (resp3, nested) {
                    (false, _) => number(b'*', pairs.len() * 2, out),
                    (true, false) => number(b'%', pairs.len(), out),
                    (true, true) => number(b'*', pairs.len(), out),
                }
                for (first, second) in pairs {
                    if nested {
                        number(b'*', 2, out);
                    }
                    first.encode(protocol, out);
                    second.encode(protocol, out);
                }
            }
        }
    }

    /// About the length of its encoding. Strings that share memory count each time.
    pub fn weight(&self) -> u64 {
        const FRAME_BYTES: u64 = 8;
        let of_all = |items: &Vec<Self>| items.iter().map(Self::weight).sum::<u64>();
        FRAME_BYTES
            + match self {
                Self::Status(bytes)
                | Self::Error(bytes)
                | Self::Decimal(bytes)
                | Self::Bulk(bytes)
                | Self::Verbatim(bytes)
                | Self::Formatted(_, bytes)
                | Self::BigNumber(bytes) => bytes.len() as u64,
                Self::Integer(_)
                | Self::Double(_)
                | Self::Boolean(_)
                | Self::Null
                | Self::NullArray => 0,
                Self::Array(items) | Self::Set(items) => of_all(items),
                Self::Pushes(pushes) => pushes.iter().map(of_all).sum(),
                Self::Map(pairs) | Self::Pairs(pairs) => {
                    pairs.iter().map(|(first, second)| first.weight() + second.weight()).sum()
                }
            }
    }

    /// Opens an array whose `len` elements the caller encodes next.
    pub fn encode_array_header(len: usize, out: &mut Vec<u8>) {
        number(b'*', len, out);
    }
}

/// A command travels as a reply would that is an array of its words.
pub fn encode_command(words: &[impl AsRef<[u8]>], out: &mut Vec<u8>) {
    number(b'*', words.len(), out);
    words.iter().for_each(|word| blob(b'$', b"", word.as_ref(), out));
}

/// Line breaks become spaces, so that a client's text in an error cannot forge a reply.
fn line(tag: u8, text: &[u8], out: &mut Vec<u8>) {
    out.push(tag);
    out.extend(text.iter().map(|&byte| if matches!(byte, b'\r' | b'\n') { b' ' } else { byte }));
    out.extend_from_slice(b"\r\n");
}

fn number(tag: u8, value: impl itoa::Integer, out: &mut Vec<u8>) {
    out.push(tag);
    out.extend_from_slice(itoa::Buffer::new().format(value).as_bytes());
    out.extend_from_slice(b"\r\n");
}

fn double(value: f64, resp3: bool, out: &mut Vec<u8>) {
    out.extend(resp3.then_some(b','));
    let start = out.len();
    crate::write_double(value, out);
    if !resp3 {
        // The length goes in front, but is only known now.
        let len = out.len() - start;
        number(b'$', len, out);
        out[start..].rotate_left(len);
    }
    out.extend_from_slice(b"\r\n");
}

fn blob(tag: u8, prefix: &[u8], bytes: &[u8], out: &mut Vec<u8>) {
    number(tag, prefix.len() + bytes.len(), out);
    out.reserve(prefix.len() + bytes.len() + 2);
    out.extend_from_slice(prefix);
    out.extend_from_slice(bytes);
    out.extend_from_slice(b"\r\n");
}

impl From<Bytes> for Reply {
    fn from(bytes: Bytes) -> Self {
        Self::Bulk(bytes)
    }
}

impl From<&'static str> for Reply {
    fn from(text: &'static str) -> Self {
        Self::Bulk(text.into())
    }
}

impl From<String> for Reply {
    fn from(text: String) -> Self {
        Self::Bulk(text.into())
    }
}

impl From<i64> for Reply {
    fn from(value: i64) -> Self {
        Self::Integer(value)
    }
}

impl From<f64> for Reply {
    fn from(value: f64) -> Self {
        Self::Double(value)
    }
}

impl From<u64> for Reply {
    fn from(value: u64) -> Self {
        Self::Integer(value.try_into().unwrap_or(i64::MAX))
    }
}

impl From<usize> for Reply {
    fn from(value: usize) -> Self {
        (value as u64).into()
    }
}

/// Commands answer yes and no with 1 and 0 in both protocols.
impl From<bool> for Reply {
    fn from(value: bool) -> Self {
        Self::Integer(value.into())
    }
}

impl<T: Into<Reply>> From<Option<T>> for Reply {
    fn from(value: Option<T>) -> Self {
        value.map_or(Self::Null, Into::into)
    }
}
