//! Reads files that gzip or Zstandard has compressed. Their first bytes tell, and not their names.

use std::io::{self, Cursor, ErrorKind, Read};

use flate2::read::MultiGzDecoder;

const GZIP_MAGIC: &[u8] = b"\x1f\x8b";
const ZSTD_MAGIC: &[u8] = b"\x28\xb5\x2f\xfd";

/// What `source` holds, whether it is compressed or not. It need not be able to seek.
pub fn decompressed<'a>(mut source: impl Read + 'a) -> io::Result<Box<dyn Read + 'a>> {
    let mut start = Vec::new();
    source.by_ref().take(ZSTD_MAGIC.len() as u64).read_to_end(&mut start)?;
    let is_gzip = start.starts_with(GZIP_MAGIC);
    // `pzstd` starts with one of the 16 kinds of frame that a decoder skips.
    let is_zstd = start == ZSTD_MAGIC || matches!(start[..], [0x50..=0x5f, 0x2a, 0x4d, 0x18]);
    let whole = Rejoined { start: Cursor::new(start), rest: source };
    Ok(if is_gzip {
        Box::new(Decoder("gzip", MultiGzDecoder::new(whole)))
    } else if is_zstd {
        Box::new(Decoder("zstd", zstd::Decoder::new(whole)?))
    } else {
        Box::new(whole)
    })
}

/// Like [`Read::chain`], but the first read goes on past `start`, since callers look for a file's
/// whole header in it.
struct Rejoined<R> {
    start: Cursor<Vec<u8>>,
    rest: R,
}

impl<R: Read> Read for Rejoined<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.start.read(buffer)?;
        Ok(count + self.rest.read(&mut buffer[count..])?)
    }
}

/// Names the format in a decoder's errors. A compressed file that is cut short is damaged, and must
/// not pass for an append-only file that a crash has cut.
struct Decoder<R>(&'static str, R);

impl<R: Read> Read for Decoder<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.1.read(buffer).map_err(|error| match error.kind() {
            ErrorKind::Interrupted => error,
            _ => io::Error::other(format!("cannot decompress it as {}: {error}", self.0)),
        })
    }
}
