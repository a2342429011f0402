//! Checks a document against itself.

use rutile_txn::Result;

use super::Document;
use super::node::{Collection, DAMAGED, View};
use super::number::Packing;
use super::paged::{self, Paged};
use super::pieces::{Piece, ROOT};
use super::walk::Event;
use crate::encoding::codec::Reader;
use crate::keyspace::check::{Fingerprint, UsedRecords, ensure};
use crate::keyspace::txn::Txn;
use crate::types::size::USUAL_MEMBER_BYTES;

impl Document {
    pub(super) fn audit(&self, txn: &mut Txn, used: &mut UsedRecords) -> Result<()> {
        let root = self.root.as_ref().ok_or(DAMAGED)?;
        let (mut packing, mut unchecked) = (Packing::Mixed, Vec::new());
        self.walk(txn, root, &mut |event| {
            let number = if let Event::Number(number) = event { Some(number) } else { None };
            let is_end = matches!(event, Event::EndArray);
            ensure(is_end || packing.holds(number), "an array holds what its packing cannot")?;
            match event {
                Event::Array { packing: inner, .. } => packing = inner,
                Event::EndArray => packing = Packing::Mixed,
                Event::Name(name) => check_text(&mut unchecked, name, true)?,
                Event::String { bytes, offset, piece } => {
                    check_text(&mut unchecked, piece, offset + piece.len() as u64 == bytes)?;
                }
                _ => {}
            }
            Result::Ok(())
        })?;
        let bytes = self.for_each_piece(txn, root, &mut |txn, piece| match piece {
            Piece::LongString(blob) => used.add_blob(blob),
            Piece::Paged(collection, paged) => self.audit_paged(txn, collection, paged, used),
        })?;
        let is_root_paged = matches!(root.view(), View::Paged { number: ROOT, .. });
        ensure(is_root_paged != self.root_head.is_empty(), "it has a head that it does not use")?;
        ensure(bytes == self.object_bytes, "its size does not match its members")?;
        self.entry.audit_stored_len(bytes.div_ceil(USUAL_MEMBER_BYTES))
    }

    fn audit_paged(
        &self,
        txn: &mut Txn,
        collection: Collection,
        paged: &Paged,
        used: &mut UsedRecords,
    ) -> Result<()> {
        ensure(paged.number <= self.last_number, "it uses a number that is yet to be issued")?;
        if paged.number != ROOT {
            used.add_record(&paged::head_key(self.owner.ok_or(DAMAGED)?, paged.number));
        }
        let (mut expected, mut indexed) = (Fingerprint::default(), Fingerprint::default());
        let mut position = 0;
        paged.members.audit(txn, used, &mut |member| {
            let mut reader = Reader(member);
            let (name, _) = collection.read_member(&mut reader)?;
            if paged.index.is_some() {
                expected.add(&paged::index_entry(name, position)[..]);
            }
            position += 1;
            ensure(reader.is_empty(), "a member has bytes after its end")
        })?;
        if let Some(index) = &paged.index {
            index.audit(txn, used, &mut |entry| {
                indexed.add(&entry[..]);
                Ok(())
            })?;
        }
        ensure(expected == indexed, "an object's index does not match its members")
    }
}

/// `unchecked` carries the start of a character from one piece of a string to the next.
fn check_text(unchecked: &mut Vec<u8>, piece: &[u8], is_last: bool) -> Result<()> {
    unchecked.extend_from_slice(piece);
    let checked = match str::from_utf8(unchecked) {
        Ok(text) => text.len(),
        Err(error) => {
            ensure(!is_last && error.error_len().is_none(), "a string is not UTF-8")?;
            error.valid_up_to()
        }
    };
    unchecked.drain(..checked);
    Ok(())
}
