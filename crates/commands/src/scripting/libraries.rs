//! The libraries of functions. Every change revises their system tables, and so holds on all front
//! ends from its commit on.

use std::sync::Arc;
use std::time::Duration;

use bytes::{Buf, BufMut, Bytes};
use foldhash::HashSet;
use rutile_data::{SystemTable, Txn};
use rutile_script::{Declaration, Flags, Library, Limits};

use super::bridge;
use super::memo::Memo;
use crate::{Call, Error, Result};

/// The bit among a stored function's flags that says that a description follows.
const DESCRIBED: u8 = 0x80;
/// How long FUNCTION LOAD lets a library run, as in Redis.
const LOAD_TIME: Duration = Duration::from_millis(500);

const DAMAGED: Error = Error::Txn(rutile_data::Error::Corrupt("a library of functions"));

pub(crate) struct Stored {
    pub library: Library,
    /// In the order in which the library registers them.
    pub declarations: Vec<Declaration>,
}

pub(crate) struct Function {
    pub stored: Arc<Stored>,
    pub index: usize,
}

/// What becomes of the libraries that are there when others are restored.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Policy {
    /// They stay, and one of the same name is an error.
    Append,
    Replace,
    Flush,
}

/// The code of every library, with its shebang, in order of name.
pub fn sources(txn: &mut Txn) -> Result<Vec<Bytes>> {
    Ok(all(txn)?.into_iter().map(|stored| stored.library.text).collect())
}

/// Loads all of the libraries, or after an error reply none.
pub fn restore(call: &mut Call, sources: Vec<Bytes>, policy: Policy) -> Result<()> {
    let (mut incoming, mut names, limits) =
        (Vec::new(), HashSet::default(), call.context.settings.scripts);
    for source in sources {
        let library = Library::parse(source)?;
        if !names.insert(library.name.clone()) {
            return Err(Error::quoting("Library '", &library.name, "' already exists"));
        }
        if policy == Policy::Append
            && let Some(stored) = get(call.txn, &library.name)?
            && !(call.may_be_repeated() && stored.library.text == library.text)
        {
            return Err(Error::quoting("Library ", &library.name, " already exists"));
        }
        incoming.push(declare(call, library, limits)?);
    }
    install(call.txn, &incoming, policy == Policy::Flush)
}

/// Returns the library's name.
pub(crate) fn load(call: &mut Call, source: &Bytes, replaces: bool) -> Result<Bytes> {
    let library = Library::parse(source.clone())?;
    let name = library.name.clone();
    match get(call.txn, &name)? {
        Some(stored) if call.may_be_repeated() && stored.library.text == source => return Ok(name),
        Some(_) if !replaces => return Err(Error::quoting("Library '", &name, "' already exists")),
        // Many clients load their library as they connect, which need not disturb anyone.
        Some(stored) if stored.library.text == source => return Ok(name),
        _ => {}
    }
    let mut limits = call.context.settings.scripts;
    if !call.txn.is_verbatim() {
        limits.time = LOAD_TIME;
    }
    let stored = declare(call, library, limits)?;
    install(call.txn, &[stored], false)?;
    Ok(name)
}

/// Returns whether there was such a library.
pub(crate) fn delete(txn: &mut Txn, name: &[u8]) -> Result<bool> {
    let Some(stored) = get(txn, name)? else { return Ok(false) };
    let (mut libraries, mut functions) =
        (SystemTable::LIBRARIES.revise(txn)?, SystemTable::FUNCTIONS.open(txn)?);
    libraries.remove(txn, name)?;
    txn.log(None, &[&b"FUNCTION"[..], b"DELETE", name]);
    let keys = stored.keys();
    functions.prefetch(txn, &keys)?;
    for key in keys {
        functions.remove(txn, &key)?;
    }
    libraries.save(txn)?;
    functions.save(txn)?;
    Ok(true)
}

pub(crate) fn flush(txn: &mut Txn) -> Result<()> {
    txn.log(None, &["FUNCTION", "FLUSH"]);
    SystemTable::LIBRARIES.clear(txn)?;
    Ok(SystemTable::FUNCTIONS.clear(txn)?)
}

pub(crate) fn all(txn: &mut Txn) -> Result<Vec<Stored>> {
    let mut records = SystemTable::LIBRARIES.open(txn)?.all(txn, true)?;
    records.sort_unstable();
    records.into_iter().map(|(_, record)| Stored::decode(record).ok_or(DAMAGED)).collect()
}

/// How many libraries and functions there are.
pub(crate) fn counts(txn: &mut Txn) -> Result<(u64, u64)> {
    Ok((SystemTable::LIBRARIES.open(txn)?.len(), SystemTable::FUNCTIONS.open(txn)?.len()))
}

pub(crate) fn find(call: &mut Call, name: &[u8]) -> Result<Option<Arc<Function>>> {
    let key = Bytes::from(name.to_ascii_lowercase());
    let memo = call
        .context
        .shared
        .scripting
        .functions
        .get(call.txn, |_| Ok::<_, Error>(Memo::default()))?;
    if let Some(function) = memo.get(&key) {
        return Ok(Some(function));
    }
    let Some(library) = SystemTable::FUNCTIONS.open(call.txn)?.get(call.txn, &key)? else {
        return Ok(None);
    };
    let stored = Arc::new(get(call.txn, &library)?.ok_or(DAMAGED)?);
    let keys = stored.keys();
    let function = |index| Arc::new(Function { stored: Arc::clone(&stored), index });
    let found = function(keys.iter().position(|other| *other == key).ok_or(DAMAGED)?);
    // Backwards, so that of two names that differ only in case the first counts.
    let entries = keys.into_iter().enumerate().rev().map(|(index, key)| (key, function(index)));
    memo.extend(entries, stored.library.text.len());
    Ok(Some(found))
}

fn get(txn: &mut Txn, name: &[u8]) -> Result<Option<Stored>> {
    let record = SystemTable::LIBRARIES.open(txn)?.get(txn, name)?;
    record.map(|record| Stored::decode(record).ok_or(DAMAGED)).transpose()
}

fn declare(call: &mut Call, library: Library, limits: Limits) -> Result<Stored> {
    let declarations = bridge::prepare(call, limits, |run| match run.declare(&library) {
        Err(rutile_script::Error::Halted(rutile_script::Halt::Time)) => {
            let text = "ERR Error registering functions: ERR FUNCTION LOAD timeout";
            Err(rutile_script::Error::Raised(text.into()))
        }
        result => result,
    })?;
    if declarations.is_empty() {
        return Err(Error::other("No functions registered"));
    }
    Ok(Stored { library, declarations })
}

/// Puts libraries in the place of those of the same names, or of all, unless functions clash.
fn install(txn: &mut Txn, incoming: &[Stored], flushes: bool) -> Result<()> {
    let replaced: HashSet<_> = incoming.iter().map(|stored| &stored.library.name).collect();
    let (functions, mut taken) = (SystemTable::FUNCTIONS.open(txn)?, HashSet::<Bytes>::default());
    for stored in incoming {
        let keys = stored.keys();
        functions.prefetch(txn, &keys)?;
        for (key, Declaration { name, .. }) in keys.iter().zip(&stored.declarations) {
            let owner = functions.get(txn, key)?.filter(|_| !flushes);
            if taken.contains(key) || owner.is_some_and(|owner| !replaced.contains(&owner)) {
                return Err(Error::quoting("Function ", name, " already exists"));
            }
        }
        taken.extend(keys);
    }
    if flushes {
        flush(txn)?;
    }
    for stored in incoming {
        delete(txn, &stored.library.name)?;
    }
    let (mut libraries, mut functions) =
        (SystemTable::LIBRARIES.revise(txn)?, SystemTable::FUNCTIONS.open(txn)?);
    for stored in incoming {
        let name = &stored.library.name;
        libraries.set(txn, name.clone(), stored.encode()?, None)?;
        txn.log(None, &[&b"FUNCTION"[..], b"LOAD", &stored.library.text]);
        for key in stored.keys() {
            functions.set(txn, key, name.clone(), None)?;
        }
    }
    libraries.save(txn)?;
    Ok(functions.save(txn)?)
}

impl Stored {
    fn keys(&self) -> Vec<Bytes> {
        self.declarations.iter().map(|function| function.name.to_ascii_lowercase().into()).collect()
    }

    fn encode(&self) -> Result<Bytes> {
        let size = |len: usize| u32::try_from(len).map_err(|_| rutile_data::Error::TooLarge);
        let mut out = Vec::new();
        out.put_u32(size(self.declarations.len())?);
        for Declaration { name, description, flags } in &self.declarations {
            out.put_u8(flags.bits() | if description.is_some() { DESCRIBED } else { 0 });
            for text in std::iter::once(name).chain(description) {
                out.put_u32(size(text.len())?);
                out.put_slice(text);
            }
        }
        out.put_slice(&self.library.text);
        Ok(out.into())
    }

    fn decode(mut record: Bytes) -> Option<Self> {
        fn text(record: &mut Bytes) -> Option<Bytes> {
            let len = record.try_get_u32().ok()? as usize;
            (len <= record.len()).then(|| record.split_to(len))
        }
        let mut declarations = Vec::new();
        for _ in 0..record.try_get_u32().ok()? {
            let (flags, name) = (record.try_get_u8().ok()?, text(&mut record)?);
            let description = if flags & DESCRIBED == 0 { None } else { Some(text(&mut record)?) };
            declarations.push(Declaration {
                name,
                description,
                flags: Flags::from_bits_truncate(flags),
            });
        }
        Some(Self { library: Library::parse(record).ok()?, declarations })
    }
}
