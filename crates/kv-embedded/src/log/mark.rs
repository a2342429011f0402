//! The *mark*: a file that holds the number of the last synced commit. It shows when the log has lost
//! its end, which the log itself cannot. It needs no sync of its own: it may lag, but is never ahead.

use std::io::{self, Read};

use bytes::Buf;

use crate::files::WritableFile;
use crate::{OpenError, Sequence};

pub const FILE: &str = "commits";
const BYTES: usize = 16;

pub fn write(file: &dyn WritableFile, synced: Sequence) -> io::Result<()> {
    file.write_at(&(u128::from(synced) << 64 | u128::from(!synced)).to_be_bytes(), 0)
}

pub fn read(file: impl Read) -> Result<Sequence, OpenError> {
    let mut bytes = Vec::new();
    file.take(BYTES as u64 + 1).read_to_end(&mut bytes)?;
    let mut rest = &bytes[..];
    match (bytes.len() == BYTES).then(|| (rest.get_u64(), rest.get_u64())) {
        Some((synced, check)) if synced == !check => Ok(synced),
        // Never written, or lengthened just before a power cut.
        _ if bytes.iter().all(|byte| *byte == 0) => Ok(0),
        _ => Err(OpenError::DamagedMark),
    }
}
