//! Checksums of values and of all the data. They equal Redis's, so that the two can be compared.
//!
//! They depend on whether something expires, but not on when, and not on a stream's groups. Those of
//! arrays are Rutile's own, since Redis's take time in proportion to the highest index. As in
//! Redis, the content of a module's value does not count.

use ring::digest::{SHA1_FOR_LEGACY_USE_ONLY as SHA1, digest};
use rutile_data::transfer::{self, TransferError};
use rutile_data::{Db, Entry, Txn, keyspace};
use rutile_rdb::payload::Payload;
use rutile_rdb::{Kind, Part};

use crate::admin::prelude::*;

/// The keys of a database are read this many at a time.
const PAGE_LEN: usize = 1000;
/// Redis's number for the types of modules.
const MODULE_TYPE: u32 = 5;

#[derive(Default)]
struct Checksum([u8; 20]);

impl Checksum {
    /// Adds bytes whose order among their neighbours does not matter.
    fn add(&mut self, bytes: &[u8]) {
        self.0.iter_mut().zip(digest(&SHA1, bytes).as_ref()).for_each(|(own, new)| *own ^= new);
    }

    /// Adds bytes whose order matters.
    fn append(&mut self, bytes: &[u8]) {
        self.add(bytes);
        let next = digest(&SHA1, &self.0);
        self.0.copy_from_slice(next.as_ref());
    }

    fn of_pair(first: &[u8], second: &[u8]) -> Self {
        let mut pair = Self::default();
        pair.append(first);
        pair.append(second);
        pair
    }

    /// A missing key adds nothing.
    fn append_value(&mut self, txn: &mut Txn, db: Db, key: &Bytes) -> Result<()> {
        let entry = Entry::open(txn, db, key)?;
        if !entry.exists() {
            return Ok(());
        }
        let expires = entry.expires_at().is_some();
        match entry.kind() {
            Some(rutile_data::Kind::JSON | rutile_data::Kind::BLOOM) => {
                self.append(&MODULE_TYPE.to_be_bytes())
            }
            _ => self.append_content(txn, entry)?,
        }
        if expires {
            self.add(b"!!expire!!");
        }
        Ok(())
    }

    fn append_content(&mut self, txn: &mut Txn, entry: Entry) -> Result<()> {
        let dumped = transfer::dump(txn, entry)?;
        let payload = Payload::open(&dumped).ok_or(Error::fixed("ERR the value cannot be read"))?;
        let (mut is_first, mut string) = (true, None);
        payload.value(|kind, part| {
            if std::mem::take(&mut is_first) {
                self.append(&type_number(kind).to_be_bytes());
            }
            self.append_part(kind, part, &mut string);
            Ok::<_, TransferError>(())
        })?;
        string.inspect(|string| self.append(string));
        Ok(())
    }

    /// A string counts as a whole, so its chunks are gathered in `string`.
    fn append_part(&mut self, kind: Kind, part: Part, string: &mut Option<Vec<u8>>) {
        match part {
            Part::Chunk(chunk) => string.get_or_insert_default().extend_from_slice(&chunk),
            Part::Member(member) if kind == Kind::Set => self.add(&member),
            Part::Member(element) => self.append(&element),
            Part::Scored(member, score) => {
                let mut digits = Vec::new();
                rutile_resp::write_short_double(score, &mut digits);
                self.add(&Self::of_pair(&member, &digits).0);
            }
            Part::Field { name, value, expires_at } => {
                let mut field = Self::of_pair(&name, &value);
                expires_at.inspect(|_| field.add(b"!!hexpire!!"));
                self.add(&field.0);
            }
            Part::Entry(id, words) => {
                self.append(format!("{}.{}", id.ms, id.seq).as_bytes());
                words.iter().for_each(|word| self.append(word));
            }
            Part::Indexed(index, value) => {
                self.append(&index.to_be_bytes());
                self.append(&value);
            }
            Part::NextIndex(_)
            | Part::Module(_)
            | Part::DeletedEntry(..)
            | Part::Node
            | Part::Released(_)
            | Part::IdempotenceLimits(_)
            | Part::Producer(_)
            | Part::Produced(_)
            | Part::IdempotenceCounts(_)
            | Part::Info(_)
            | Part::Group(_)
            | Part::Pending(_)
            | Part::Consumer(_)
            | Part::Claimed(_) => {}
        }
    }

    fn reply(&self) -> Reply {
        Reply::Status(data_encoding::HEXLOWER.encode(&self.0).into())
    }
}

/// Redis's number for the type.
fn type_number(kind: Kind) -> u32 {
    match kind {
        Kind::String => 0,
        Kind::List => 1,
        Kind::Set => 2,
        Kind::SortedSet => 3,
        Kind::Hash => 4,
        Kind::Json | Kind::Bloom => MODULE_TYPE,
        Kind::Stream => 6,
        Kind::Array => 7,
    }
}

pub fn of_value(txn: &mut Txn, db: Db, key: &Bytes) -> Result<Reply> {
    let mut checksum = Checksum::default();
    checksum.append_value(txn, db, key)?;
    Ok(checksum.reply())
}

pub fn of_all(txn: &mut Txn) -> Result<Reply> {
    let mut all = Checksum::default();
    for (db, _) in keyspace::counts(txn)?.into_iter().filter(|(_, counts)| counts.keys > 0) {
        all.append(&db.to_be_bytes());
        let mut cursor = Some(0);
        while let Some(from) = cursor {
            let (page, next) = keyspace::scan(txn, db, from, PAGE_LEN)?;
            txn.prefetch(db, page.iter().map(|(key, _)| &key[..]))?;
            for (key, _) in page {
                let mut one = Checksum::default();
                one.append(&key);
                one.append_value(txn, db, &key)?;
                all.add(&one.0);
            }
            cursor = Some(next).filter(|next| *next != 0);
        }
    }
    Ok(all.reply())
}
