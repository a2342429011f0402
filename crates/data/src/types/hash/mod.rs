//! Hashes, with an expiry time for each field.
//!
//! A small hash lives in its meta record, and a large one in a table. Apart from that, a hash is
//! *compact* for as long as Redis would keep it in a listpack, and while it is, its fields come
//! back in the order in which they were added.
//!
//! Looking the key up deletes a bounded number of expired fields. Any that remain are hidden, but
//! count towards the length until the sweeper has got to them.

mod large;
mod logging;
mod registration;
mod small;
mod transfer;

use bytes::Bytes;
use rutile_txn::Result;

use self::large::Large;
use self::logging::FieldChange;
pub(crate) use self::registration::TYPE;
use self::small::Small;
use crate::encoding::catalog::Db;
use crate::encoding::layout;
use crate::encoding::meta::{Kind, RedisEncoding, Value};
use crate::keyspace::check::{self, UsedRecords, ensure};
use crate::keyspace::entry::Entry;
use crate::keyspace::events::EventClass;
use crate::keyspace::txn::Txn;
use crate::types::sample::Picks;

/// Redis's defaults for `hash-max-listpack-entries` and `hash-max-listpack-value`.
const MAX_COMPACT_FIELDS: u64 = 512;
const MAX_COMPACT_BYTES: usize = 64;
/// Expired fields deleted by one lookup.
const EXPIRY_BATCH: usize = 1000;
const EXPIRES_UNSEEN: &str = "a field expires sooner than its key says";

/// A field's last millisecond, if it has one.
pub type FieldExpiry = Option<u64>;

#[derive(Clone)]
struct Field {
    name: Bytes,
    value: Bytes,
    expires_at: FieldExpiry,
}

fn is_live(expires_at: FieldExpiry, txn: &Txn) -> bool {
    expires_at.is_none_or(|at| at >= txn.expiry_horizon())
}

enum Fields {
    Small(Small),
    Large(Large),
}

/// A key that holds a hash or is missing. Changes count only once [`Hash::save`] is called.
pub struct Hash {
    entry: Entry,
    encoding: RedisEncoding,
    fields: Fields,
    changed: bool,
    /// What has changed since it was saved, if the transaction is logged.
    unlogged: Vec<FieldChange>,
}

impl Hash {
    pub fn open(txn: &mut Txn, db: Db, name: &Bytes) -> Result<Self> {
        Self::of(Entry::open(txn, db, name)?)
    }

    pub fn of(entry: Entry) -> Result<Self> {
        let (encoding, fields) = match entry.value_of(Kind::HASH)? {
            None => (RedisEncoding::Listpack, Fields::Small(Small::default())),
            Some(value) => match value.object {
                None => (value.encoding, Fields::Small(Small::decode(&value.body)?)),
                Some(object) => (value.encoding, Fields::Large(Large::decode(object, value)?)),
            },
        };
        Ok(Self { entry, encoding, fields, changed: false, unlogged: Vec::new() })
    }

    pub fn len(&self) -> u64 {
        match &self.fields {
            Fields::Small(small) => small.fields.len() as u64,
            Fields::Large(large) => large.table.len,
        }
    }

    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Fetches fields that are about to be used, in one round trip.
    pub fn prefetch<'n>(
        &self,
        txn: &mut Txn,
        names: impl IntoIterator<Item = &'n Bytes>,
    ) -> Result<()> {
        match &self.fields {
            Fields::Small(_) => Ok(()),
            Fields::Large(large) => {
                large.table.prefetch(txn, names.into_iter().map(|name| &name[..]))
            }
        }
    }

    /// Fetches one field of many hashes, in one round trip.
    pub fn prefetch_across<'h>(
        txn: &mut Txn,
        hashes: impl IntoIterator<Item = &'h Self>,
        name: &[u8],
    ) -> Result<()> {
        let layout = txn.layout;
        txn.records.prefetch(hashes.into_iter().filter_map(|hash| match &hash.fields {
            Fields::Small(_) => None,
            Fields::Large(large) => Some(layout.named(layout::fields(large.table.id), name)),
        }))
    }

    pub fn get(&self, txn: &mut Txn, name: &[u8]) -> Result<Option<Bytes>> {
        match &self.fields {
            Fields::Small(small) => Ok(small.get(name).map(|field| field.value.clone())),
            Fields::Large(large) => large.get(txn, name),
        }
    }

    /// The length of a field's value and its expiry, without reading a long value.
    pub fn field_len_and_expiry(
        &self,
        txn: &mut Txn,
        name: &[u8],
    ) -> Result<Option<(u64, FieldExpiry)>> {
        match &self.fields {
            Fields::Small(small) => {
                Ok(small.get(name).map(|f| (f.value.len() as u64, f.expires_at)))
            }
            Fields::Large(large) => large.field_len_and_expiry(txn, name),
        }
    }

    /// Sets a field's value and expiry, and returns whether the field is new.
    pub fn set(
        &mut self,
        txn: &mut Txn,
        name: Bytes,
        value: Bytes,
        expires_at: FieldExpiry,
    ) -> Result<bool> {
        if name.len().max(value.len()) > MAX_COMPACT_BYTES {
            self.encoding = RedisEncoding::Hashtable;
        }
        self.note(txn, || FieldChange::Set(name.clone(), value.clone()));
        if expires_at.is_some() {
            self.note(txn, || FieldChange::Expiry(name.clone(), expires_at));
        }
        let is_new = self.put(txn, Field { name, value, expires_at })?;
        if self.len() > MAX_COMPACT_FIELDS {
            self.encoding = RedisEncoding::Hashtable;
        }
        Ok(is_new)
    }

    /// Redis changes a compact hash's encoding at the first attempt to set an expiry.
    pub fn recode_for_expiries(&mut self, txn: &mut Txn) -> Result<()> {
        if self.encoding == RedisEncoding::Listpack && !self.is_empty() {
            self.encoding = RedisEncoding::ListpackEx;
            self.entry.recode(txn, self.encoding)?;
        }
        Ok(())
    }

    /// Changes the expiry of a field that exists.
    pub fn set_expiry(
        &mut self,
        txn: &mut Txn,
        name: &[u8],
        expires_at: FieldExpiry,
    ) -> Result<()> {
        self.changed = true;
        self.note(txn, || FieldChange::Expiry(Bytes::copy_from_slice(name), expires_at));
        match &mut self.fields {
            Fields::Small(small) => {
                small.set_expiry(name, expires_at);
                Ok(())
            }
            Fields::Large(large) => large.set_expiry(txn, name, expires_at),
        }
    }

    /// Returns whether the field existed.
    pub fn remove(&mut self, txn: &mut Txn, name: &[u8]) -> Result<bool> {
        let removed = match &mut self.fields {
            Fields::Small(small) => small.remove(name),
            Fields::Large(large) => large.remove(txn, name)?,
        };
        self.changed |= removed;
        if removed {
            self.note(txn, || FieldChange::Removal(Bytes::copy_from_slice(name)));
        }
        Ok(removed)
    }

    /// Every name and value. Without `with_values`, the values may be left empty.
    pub fn all(&self, txn: &mut Txn, with_values: bool) -> Result<Vec<(Bytes, Bytes)>> {
        Ok(self.scan(txn, 0, usize::MAX, with_values)?.0)
    }

    /// About `count` fields from `cursor` on, and the next cursor. A small or compact hash is
    /// returned whole.
    pub fn scan(
        &self,
        txn: &mut Txn,
        cursor: u64,
        count: usize,
        with_values: bool,
    ) -> Result<(Vec<(Bytes, Bytes)>, u64)> {
        let (mut fields, next) = match &self.fields {
            Fields::Small(small) => (small.fields.clone(), 0),
            Fields::Large(large) if self.is_compact() => (large.all(txn, with_values)?, 0),
            Fields::Large(large) => large.scan(txn, cursor, count, with_values)?,
        };
        if self.encoding == RedisEncoding::ListpackEx {
            // Redis keeps such a hash in order of expiry.
            fields.sort_by_key(|field| field.expires_at.unwrap_or(u64::MAX));
        }
        Ok((pairs(fields), next))
    }

    pub fn sample(
        &mut self,
        txn: &mut Txn,
        picks: Picks,
        with_values: bool,
    ) -> Result<Vec<(Bytes, Bytes)>> {
        // Fields are picked at random among the stored rows, so none of those may have expired.
        if !txn.follows_master() && self.drop_expired(txn, usize::MAX)? {
            txn.as_expiry(|txn| self.save(txn))?;
        }
        if let Fields::Large(large) = &self.fields
            && let Some(rows) = picks.among_rows(txn, &large.table)?
        {
            return large.fields_of(txn, rows, with_values).map(pairs);
        }
        let all = self.all(txn, with_values)?;
        picks.among(txn, all)
    }

    /// Stores the changes, if there are any. A hash with no fields left is deleted.
    pub fn save(&mut self, txn: &mut Txn) -> Result<()> {
        if !std::mem::take(&mut self.changed) {
            return Ok(());
        }
        let changes = std::mem::take(&mut self.unlogged);
        if let Some(key) = self.entry.logged_key(txn)?
            && let Some(commands) = logging::describe(&key.name, changes)
        {
            return txn.describing(key, commands, |txn| self.store(txn));
        }
        self.store(txn)
    }

    fn store(&mut self, txn: &mut Txn) -> Result<()> {
        if self.is_empty() {
            self.fields = Fields::Small(Small::default());
            return self.entry.delete(txn).map(drop);
        }
        if let Fields::Large(large) = &self.fields
            && large.wants_rebuild(txn)
        {
            let fields = large.all(txn, true)?;
            self.refill(txn, Fields::Small(Small::default()), fields)?;
        }
        let (object, body, fields_expire_at) = match &self.fields {
            Fields::Small(small) => (None, small.encode(), small.first_expiry()),
            Fields::Large(large) => large.encode(),
        };
        let (encoding, expires_at) = (self.encoding, self.entry.expires_at());
        self.changed = false;
        self.entry.put(
            txn,
            Value { kind: Kind::HASH, encoding, expires_at, fields_expire_at, object, body },
        )
    }

    pub(crate) fn audit(&self, txn: &mut Txn, used: &mut UsedRecords) -> Result<()> {
        self.entry.audit_len(match &self.fields {
            Fields::Large(large) => large.audit(txn, used)?,
            Fields::Small(small) => {
                let stored = self.entry.value().and_then(|value| value.fields_expire_at);
                let is_seen = |first| stored.is_some_and(|stored| stored <= first);
                ensure(small.first_expiry().is_none_or(is_seen), EXPIRES_UNSEEN)?;
                check::count_distinct(small.fields.iter().map(|field| &field.name[..]))?
            }
        })
    }

    fn is_compact(&self) -> bool {
        self.encoding != RedisEncoding::Hashtable
    }

    fn put(&mut self, txn: &mut Txn, field: Field) -> Result<bool> {
        self.changed = true;
        let keep_order = self.is_compact();
        match &mut self.fields {
            Fields::Large(large) => large.put(txn, field, keep_order),
            Fields::Small(small) => {
                let is_new = small.put(field);
                if small.is_overfull() {
                    let (fields, large) = (std::mem::take(&mut small.fields), Large::create(txn)?);
                    self.refill(txn, Fields::Large(large), fields)?;
                }
                Ok(is_new)
            }
        }
    }

    fn refill(&mut self, txn: &mut Txn, empty: Fields, fields: Vec<Field>) -> Result<()> {
        self.fields = empty;
        fields.into_iter().try_for_each(|field| self.put(txn, field).map(drop))
    }

    /// Returns whether anything was due.
    fn drop_expired(&mut self, txn: &mut Txn, limit: usize) -> Result<bool> {
        let len = self.len();
        let wants_names = txn.events.wants_subkeys(EventClass::HASH) || txn.is_logged();
        let mut names = wants_names.then(Vec::new);
        let due = match &mut self.fields {
            Fields::Small(small) => small.drop_expired(txn, names.as_mut()),
            Fields::Large(large) => large.drop_expired(txn, limit, names.as_mut())?,
        };
        self.changed |= due;
        if self.len() < len {
            txn.events.stats.keys.expired_fields += len - self.len();
            let names = names.unwrap_or_default();
            names.iter().for_each(|name| self.note(txn, || FieldChange::Removal(name.clone())));
            self.entry.raise_with_subkeys(txn, EventClass::HASH, "hexpired", &names)?;
            if self.is_empty() {
                self.entry.raise(txn, EventClass::GENERIC, "del")?;
            }
        }
        Ok(due)
    }
}

fn pairs(fields: Vec<Field>) -> Vec<(Bytes, Bytes)> {
    fields.into_iter().map(|field| (field.name, field.value)).collect()
}

fn drop_expired_fields(txn: &mut Txn, entry: Entry) -> Result<Entry> {
    let mut hash = Hash::of(entry)?;
    let len = hash.len();
    hash.drop_expired(txn, EXPIRY_BATCH)?;
    match &hash.fields {
        // The field that was to expire first has been prolonged or removed.
        Fields::Large(large) if hash.len() == len => {
            let fields_expire_at = large.encode().2;
            hash.entry.amend_unlogged(txn, |value| Value { fields_expire_at, ..value })?;
        }
        _ => hash.save(txn)?,
    }
    Ok(hash.entry)
}

/// A hash as a reader that may not delete is to see it. A large one hides its fields as it is read.
fn without_expired_fields(txn: &Txn, value: &Value) -> Result<Option<Value>> {
    if value.object.is_some() {
        return Ok(Some(value.clone()));
    }
    let mut small = Small::decode(&value.body)?;
    small.drop_expired(txn, None);
    let (body, fields_expire_at) = (small.encode(), small.first_expiry());
    Ok((!small.fields.is_empty()).then_some(Value { body, fields_expire_at, ..*value }))
}
