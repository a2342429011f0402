use bytes::Bytes;
use rutile_types::Txn;
use rutile_types::transfer::{Import, Result};
use crate::state::State;
pub fn sources(_: &mut Txn) -> Result<Vec<Bytes>> { Ok(Vec::new()) }
pub fn finish(import: Import, _: &State, _: bool, mut also: impl FnMut(&mut Txn) -> Result<()>) -> Result<()> {
    import.finish(|txn, _| also(txn))
}
