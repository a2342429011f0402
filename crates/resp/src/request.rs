//! Parses requests from a growing buffer.
//!
//! The parser keeps its place between reads, so its work is linear however the bytes arrive.
//! Memory follows the bytes received, never a length that the client announced.

use bytes::{Buf, Bytes, BytesMut};

use crate::{parse_int, split_line};

/// The longest argument, and so the longest string. The same as Redis's default.
pub const MAX_BULK_BYTES: usize = 512 << 20;
/// The longest inline command or length line.
const MAX_LINE_BYTES: usize = 64 << 10;
/// The most arguments, and the longest, before the client has logged in. The same as Redis's.
const MAX_UNAUTHENTICATED_ARGUMENTS: usize = 10;
const MAX_UNAUTHENTICATED_BULK_BYTES: usize = 16 << 10;
/// Room made for arguments on the word of the array's header alone.
const TRUSTED_ARGUMENT_COUNT: usize = 64;

/// Input that cannot be framed. The connection answers it and closes.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum ProtocolError {
    #[error("too big inline request")]
    LongInline,
    #[error("unbalanced quotes in request")]
    UnbalancedQuotes,
    #[error("too big mbulk count string")]
    LongArrayHeader,
    #[error("invalid multibulk length")]
    ArrayLength,
    #[error("too big bulk count string")]
    LongBulkHeader,
    #[error("expected '$', got '{}'", char::from(*.0))]
    NotBulk(u8),
    #[error("invalid bulk length")]
    BulkLength,
    #[error("unauthenticated multibulk length")]
    UnauthenticatedArrayLength,
    #[error("unauthenticated bulk length")]
    UnauthenticatedBulkLength,
}

type Result<T> = std::result::Result<T, ProtocolError>;

#[derive(Default)]
pub struct Parser {
    arguments: Vec<Bytes>,
    argument_bytes: usize,
    /// Arguments that the current array still owes.
    missing: usize,
    /// Length of the argument whose header has been consumed.
    bulk_len: Option<usize>,
    /// How much of an unfinished line is known to hold no terminator.
    searched: usize,
    /// A lower limit on an argument than [`MAX_BULK_BYTES`].
    pub max_bulk_bytes: Option<usize>,
    /// The client has yet to log in, so only small requests are taken.
    pub is_unauthenticated: bool,
}

impl Parser {
    /// Takes the next whole request, never empty, off the front of `input`.
    pub fn next(&mut self, input: &mut BytesMut) -> Result<Option<Vec<Bytes>>> {
        while self.missing == 0 {
            match input.first().copied() {
                None => return Ok(None),
                Some(b'*') if self.read_array_header(input)? => {}
                Some(b'*') => return Ok(None),
                Some(_) => match self.read_inline(input)? {
                    Some(words) if words.is_empty() => {}
                    request => return Ok(request),
                },
            }
        }
        while self.missing > 0 {
            let Some(argument) = self.read_bulk(input)? else { return Ok(None) };
            self.argument_bytes += argument.len() + size_of::<Bytes>();
            self.arguments.push(argument);
            self.missing -= 1;
        }
        self.argument_bytes = 0;
        Ok(Some(std::mem::take(&mut self.arguments)))
    }

    /// Memory held by the request that is still arriving.
    pub fn held_bytes(&self) -> usize {
        self.argument_bytes
    }

    fn read_inline(&mut self, input: &mut BytesMut) -> Result<Option<Vec<Bytes>>> {
        let Some(end) = self.find(input, b'\n', ProtocolError::LongInline)? else {
            return Ok(None);
        };
        split_line(&input.split_to(end + 1)).map(Some).ok_or(ProtocolError::UnbalancedQuotes)
    }

    fn read_array_header(&mut self, input: &mut BytesMut) -> Result<bool> {
        let Some(end) = self.header_end(input, ProtocolError::LongArrayHeader)? else {
            return Ok(false);
        };
        let count = parse_int(&input[1..end]).filter(|count| *count <= i64::from(i32::MAX));
        // An empty or negative array is skipped without a reply.
        self.missing = usize::try_from(count.ok_or(ProtocolError::ArrayLength)?).unwrap_or(0);
        if self.is_unauthenticated && self.missing > MAX_UNAUTHENTICATED_ARGUMENTS {
            return Err(ProtocolError::UnauthenticatedArrayLength);
        }
        self.arguments.reserve_exact(self.missing.min(TRUSTED_ARGUMENT_COUNT));
        input.advance(end + 2);
        Ok(true)
    }

    fn read_bulk(&mut self, input: &mut BytesMut) -> Result<Option<Bytes>> {
        let len = match self.bulk_len {
            Some(len) => len,
            None => {
                let Some(end) = self.header_end(input, ProtocolError::LongBulkHeader)? else {
                    return Ok(None);
                };
                if input[0] != b'$' {
                    return Err(ProtocolError::NotBulk(input[0]));
                }
                let len = parse_int(&input[1..end]).and_then(|len| usize::try_from(len).ok());
                let len = len.filter(|len| *len <= self.max_bulk_bytes.unwrap_or(MAX_BULK_BYTES));
                let len = len.ok_or(ProtocolError::BulkLength)?;
                if self.is_unauthenticated && len > MAX_UNAUTHENTICATED_BULK_BYTES {
                    return Err(ProtocolError::UnauthenticatedBulkLength);
                }
                input.advance(end + 2);
                *self.bulk_len.insert(len)
            }
        };
        if input.len() < len + 2 {
            return Ok(None);
        }
        let argument = input.split_to(len).freeze();
        input.advance(2);
        self.bulk_len = None;
        Ok(Some(argument))
    }

    /// Where a length line's CR is, once the byte after it has arrived too.
    fn header_end(&mut self, input: &[u8], too_long: ProtocolError) -> Result<Option<usize>> {
        Ok(self.find(input, b'\r', too_long)?.filter(|end| end + 2 <= input.len()))
    }

    fn find(&mut self, input: &[u8], end: u8, too_long: ProtocolError) -> Result<Option<usize>> {
        let start = std::mem::take(&mut self.searched);
        match input[start..].iter().position(|byte| *byte == end) {
            Some(offset) => Ok(Some(start + offset)),
            None if input.len() > MAX_LINE_BYTES => Err(too_long),
            None => {
                self.searched = input.len();
                Ok(None)
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(wire: &[u8], step: usize) -> Result<Vec<Vec<Bytes>>> {
        let (mut parser, mut input, mut requests) = (Parser::default(), BytesMut::new(), vec![]);
        for piece in wire.chunks(step) {
            input.extend_from_slice(piece);
            while let Some(request) = parser.next(&mut input)? {
                requests.push(request);
            }
        }
        Ok(requests)
    }

    #[test]
    fn requests_parse_alike_however_they_are_cut() {
        let wire =
            b"*2\r\n$3\r\nGET\r\n$4\r\n\r\n\0a\r\n*0\r\n*-1\r\n\r\nset 'a b'\n*1\r\n$0\r\n\r\n";
        for step in 1..=wire.len() {
            let expected = [vec!["GET", "\r\n\0a"], vec!["set", "a b"], vec![""]];
            assert_eq!(parse(wire, step).unwrap(), expected, "step {step}");
        }
    }

    #[test]
    fn limits_hold_at_their_edges() {
        let bulk = |len: usize| parse(format!("*1\r\n${len}\r\n").as_bytes(), 99);
        assert_eq!(bulk(MAX_BULK_BYTES), Ok(vec![]));
        assert_eq!(bulk(MAX_BULK_BYTES + 1), Err(ProtocolError::BulkLength));
        assert_eq!(parse(b"*2147483647\r\n", 99), Ok(vec![]));
        assert_eq!(parse(b"*2147483648\r\n", 99), Err(ProtocolError::ArrayLength));
        assert_eq!(parse(&[b'a'; MAX_LINE_BYTES], 999), Ok(vec![]));
        assert_eq!(parse(&[b'a'; MAX_LINE_BYTES + 1], 999), Err(ProtocolError::LongInline));
    }

    #[test]
    fn malformed_frames_name_their_fault() {
        assert_eq!(parse(b"*1\r\n\r\n", 1), Err(ProtocolError::NotBulk(b'\r')));
        assert_eq!(parse(b"*1\r\n$-1\r\n", 1), Err(ProtocolError::BulkLength));
        assert_eq!(parse(b"*\r\n", 1), Err(ProtocolError::ArrayLength));
        assert_eq!(parse(b"get \"a\r\n", 1), Err(ProtocolError::UnbalancedQuotes));
    }
}
