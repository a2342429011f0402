//! A hash that lives in its meta record, its fields in the order in which they were added.

use bytes::Bytes;
use rutile_txn::Result;

use super::{Field, FieldExpiry, is_live};
use crate::encoding::codec::{Put, Reader};
use crate::keyspace::txn::Txn;

/// Every change rewrites the whole record, so it is kept to about this size.
const MAX_BYTES: usize = 1024;
/// The two lengths.
const FIELD_OVERHEAD_BYTES: usize = 2;

#[derive(Default)]
pub struct Small {
    pub fields: Vec<Field>,
}

impl Small {
    pub fn decode(body: &Bytes) -> Result<Self> {
        let (mut reader, mut fields) = (Reader(body), Vec::new());
        while !reader.is_empty() {
            let head = reader.small_number()?;
            let name = body.slice_ref(reader.raw(head as usize >> 1)?);
            let value = body.slice_ref(reader.sized()?);
            fields.push(Field {
                name,
                value,
                expires_at: reader.when(head & 1 != 0, Reader::number)?,
            });
        }
        Ok(Self { fields })
    }

    pub fn encode(&self) -> Bytes {
        let mut out = Vec::with_capacity(self.size());
        for field in &self.fields {
            out.number((field.name.len() as u64) << 1 | u64::from(field.expires_at.is_some()));
            out.raw(&field.name);
            out.sized(&field.value);
            out.optional(field.expires_at);
        }
        out.into()
    }

    pub fn is_overfull(&self) -> bool {
        self.size() > MAX_BYTES
    }

    fn size(&self) -> usize {
        self.fields.iter().map(|f| FIELD_OVERHEAD_BYTES + f.name.len() + f.value.len()).sum()
    }

    pub fn first_expiry(&self) -> FieldExpiry {
        self.fields.iter().filter_map(|field| field.expires_at).min()
    }

    pub fn get(&self, name: &[u8]) -> Option<&Field> {
        self.fields.iter().find(|field| field.name == name)
    }

    /// Returns whether the field is new.
    pub fn put(&mut self, field: Field) -> bool {
        let index = self.fields.iter().position(|other| other.name == field.name);
        match index {
            Some(index) => self.fields[index] = field,
            None => self.fields.push(field),
        }
        index.is_none()
    }

    pub fn set_expiry(&mut self, name: &[u8], expires_at: FieldExpiry) {
        if let Some(field) = self.fields.iter_mut().find(|field| field.name == name) {
            field.expires_at = expires_at;
        }
    }

    pub fn remove(&mut self, name: &[u8]) -> bool {
        self.fields.extract_if(.., |field| field.name == name).count() > 0
    }

    /// The names of the deleted fields are added to `names`, in the order of their expiry.
    pub fn drop_expired(&mut self, txn: &Txn, names: Option<&mut Vec<Bytes>>) -> bool {
        let mut expired: Vec<_> =
            self.fields.extract_if(.., |field| !is_live(field.expires_at, txn)).collect();
        if let Some(names) = names {
            expired.sort_by_key(|field| field.expires_at);
            names.extend(expired.iter().map(|field| field.name.clone()));
        }
        !expired.is_empty()
    }
}
