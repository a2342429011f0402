//! One table: an immutable file of sorted records, with an index and a Bloom filter.
//!
//! lsm-tree writes and reads these files. Its documented `Tree` cannot compact a range, go on past a
//! bad block, or open a folder without deleting from it. So the store keeps its own list of tables,
//! and uses the library's table layer, which is public but hidden from its documentation. This is the
//! only file that calls that layer, and its tests cover each call.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::ops::Bound;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use arc_swap::{ArcSwap, ArcSwapOption};
use lsm_tree::table::block::BlockType;
use lsm_tree::table::filter::block::FilterBlock;
use lsm_tree::table::filter::standard_bloom;
use lsm_tree::table::{Block, BlockHandle, DataBlock, IndexBlock};
use lsm_tree::{
    Cache, Checksum, CompressionType, DescriptorTable, InternalValue, SeqNo, Slice, ValueType,
};
use rutile_kv::Key;

use super::compression;
use crate::cache::MAX_CACHED_VALUE_BYTES;
use crate::files::{Files, Wait, read_at};
use crate::successor;

pub const EXTENSION: &str = "table";
/// After this many bad blocks in a row, the rest of the range counts as damaged.
const MAX_BAD_BLOCKS: usize = 1 << 10;
/// A lookup steps through at most this many records of a block.
const RESTART_INTERVAL: u8 = 8;
/// A value that is too large for the record cache gets into the block cache after about this many reads.
const READS_PER_ADMISSION: u32 = 16;

pub type Entry = crate::merge::Entry<Slice, Slice>;
pub type Entries<'a> = Box<dyn Iterator<Item = Result<Entry, Box<Damage>>> + 'a>;

/// What all tables of a store share.
pub struct TableFolder {
    pub path: PathBuf,
    pub files: Arc<dyn Files>,
    pub next_id: AtomicU64,
    blocks: ArcSwap<Cache>,
    descriptors: Arc<DescriptorTable>,
}

impl TableFolder {
    pub fn new(path: PathBuf, files: Arc<dyn Files>, cache_bytes: u64, open_files: usize) -> Self {
        let blocks = ArcSwap::from_pointee(Cache::with_capacity_bytes(cache_bytes));
        let descriptors = Arc::new(DescriptorTable::new(open_files));
        Self { path, files, next_id: AtomicU64::new(1), blocks, descriptors }
    }

    /// The library's cache cannot change its size, so this makes a new one, and returns whether it has.
    /// Each table goes on with the old one until it is [closed](Table::close).
    pub fn resize_cache(&self, bytes: u64) -> bool {
        let differs = self.blocks.load().capacity() != bytes;
        differs.then(|| self.blocks.store(Cache::with_capacity_bytes(bytes).into())).is_some()
    }

    pub fn path_of(&self, id: u64) -> PathBuf {
        self.path.join(format!("{id}.{EXTENSION}"))
    }
}

/// Records that cannot be read: those of `table` from `start` up to, and not including, `end`.
#[derive(Clone, Debug, thiserror::Error)]
#[error(
    "`{table}.{EXTENSION}` cannot be read from the record \"{}\" up to \"{}\": {cause}",
    start.escape_ascii(),
    end.escape_ascii()
)]
pub struct Damage {
    pub table: u64,
    pub start: Key,
    pub end: Key,
    pub cause: String,
    /// False for a failure such as a lack of file descriptors, which may pass.
    pub is_lasting: bool,
}

impl Damage {
    fn new(table: u64, start: &[u8], end: &[u8], error: &lsm_tree::Error) -> Box<Self> {
        let (cause, is_lasting) = match error {
            lsm_tree::Error::Io(error) => {
                use ErrorKind::{InvalidData, InvalidInput, NotFound, UnexpectedEof};
                let is_lasting =
                    matches!(error.kind(), InvalidData | InvalidInput | NotFound | UnexpectedEof)
                        || error.raw_os_error() == Some(rustix::io::Errno::IO.raw_os_error());
                (error.to_string(), is_lasting)
            }
            _ => ("it is damaged".into(), true),
        };
        Box::new(Self { table, start: start.into(), end: end.into(), cause, is_lasting })
    }
}

/// What the manifest says of a table.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct TableInfo {
    pub id: u64,
    pub file_bytes: u64,
    /// Of the whole file.
    pub checksum: u128,
    /// The length of its keys and values together.
    pub data_bytes: u64,
    pub records: u64,
    pub deletions: u64,
    /// It was written by a checkpoint. There are few of these and every lookup asks them all, so
    /// their filters stay in memory. They are soon merged, so they are not compressed.
    pub is_fresh: bool,
}

/// Whether a read goes through the block cache. One pass over a table would only crowd it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Caching {
    Cached,
    Uncached,
}

/// A key's hash for the Bloom filters, which serves all tables.
#[derive(Clone, Copy)]
pub struct KeyHash(u64);

impl KeyHash {
    pub fn of(key: &[u8]) -> Self {
        Self(standard_bloom::Builder::get_hash(key))
    }
}

pub struct Table {
    pub info: TableInfo,
    folder: Arc<TableFolder>,
    /// Opened by the first read, so that a start takes no longer with more tables.
    opened: ArcSwapOption<Opened>,
    /// No manifest lists it, so its file goes with the last reference to it.
    is_obsolete: AtomicBool,
}

/// A table, and the top levels of its index and its filter. The parts below are in the block cache.
struct Opened {
    table: lsm_tree::Table,
    index: IndexBlock,
    /// `None` if the filter is in one piece.
    filter_index: Option<IndexBlock>,
}

/// What a table has for a key: nothing, a deletion or a value.
type Found = Option<Option<Slice>>;

/// The block that an index names for `key`, unless the key is beyond them all.
fn block_for(index: &IndexBlock, key: &[u8]) -> Option<BlockHandle> {
    let mut blocks = index.iter();
    let block = blocks.seek(key, SeqNo::MAX).then(|| blocks.next())??;
    Some(BlockHandle::new(block.offset, block.size))
}

impl Table {
    pub fn new(folder: &Arc<TableFolder>, info: TableInfo) -> Arc<Self> {
        let (folder, opened) = (Arc::clone(folder), ArcSwapOption::empty());
        Arc::new(Self { info, folder, opened, is_obsolete: false.into() })
    }

    pub fn set_obsolete(&self, is_obsolete: bool) {
        self.is_obsolete.store(is_obsolete, Relaxed);
    }

    /// The record's value or deletion, if this table has either.
    pub fn get(&self, key: &[u8], hash: KeyHash) -> Result<Found, Box<Damage>> {
        match self.cached().and_then(|opened| self.look_up(&opened, key, hash, Wait::Yes)) {
            Ok(found) => Ok(found),
            // The damage may be in the filter, which a scan does without.
            Err(_) => {
                let found = self.range(key, &successor(key), Caching::Cached).next();
                Ok(found.transpose()?.map(|(_, value)| value))
            }
        }
    }

    /// The same, but it fails where it would wait for the disk.
    pub fn get_at_once(&self, key: &[u8], hash: KeyHash) -> lsm_tree::Result<Found> {
        let opened = self.opened.load();
        let opened = opened.as_ref().ok_or(io::Error::from(ErrorKind::WouldBlock))?;
        self.look_up(opened, key, hash, Wait::No)
    }

    fn look_up(
        &self,
        Opened { table, index, filter_index }: &Opened,
        key: &[u8],
        hash: KeyHash,
        wait: Wait,
    ) -> lsm_tree::Result<Found> {
        // The parts of the index and of the filter are never compressed.
        let part = |handle, kind| self.block(handle, kind, CompressionType::None, wait);
        let may_have = match (filter_index, &table.pinned_filter_block) {
            (Some(parts), _) => match block_for(parts, key) {
                Some(handle) => FilterBlock::new(part(handle, BlockType::Filter)?)
                    .maybe_contains_hash(hash.0)?,
                None => false,
            },
            (None, Some(filter)) => filter.maybe_contains_hash(hash.0)?,
            (None, None) => true,
        };
        let mut handle = may_have.then(|| block_for(index, key)).flatten();
        if let Some(of_part) = handle.filter(|_| table.regions.index.is_some()) {
            handle = block_for(&IndexBlock::new(part(of_part, BlockType::Index)?), key);
        }
        let Some(handle) = handle else { return Ok(None) };
        let compression = table.metadata.data_block_compression;
        let block = self.block(handle, BlockType::Data, compression, wait)?;
        Ok(DataBlock::new(block).point_read(key, SeqNo::MAX).map(|found| entry(found).1))
    }

    /// Reads through the block cache. Unlike the library's own lookup, this keeps most data blocks out
    /// of it. The record cache holds many more of the records that are used, and a buffer that is reused
    /// at once is still in the processor's cache.
    fn block(
        &self,
        handle: BlockHandle,
        kind: BlockType,
        compression: CompressionType,
        wait: Wait,
    ) -> lsm_tree::Result<Block> {
        let (blocks, id) = (self.folder.blocks.load(), (0, self.info.id).into());
        if let Some(block) = blocks.get_block(id, handle.offset()) {
            return Ok(block);
        }
        let block = self.read_block(handle, kind, compression, wait)?;
        let is_admitted = kind != BlockType::Data
            || (block.size() > MAX_CACHED_VALUE_BYTES
                && rand::random_ratio(1, READS_PER_ADMISSION));
        if is_admitted {
            blocks.insert_block(id, handle.offset(), block.clone());
        }
        Ok(block)
    }

    fn read_block(
        &self,
        handle: BlockHandle,
        kind: BlockType,
        compression: CompressionType,
        wait: Wait,
    ) -> lsm_tree::Result<Block> {
        let (descriptors, id) = (&self.folder.descriptors, (0, self.info.id).into());
        let file = match descriptors.access_for_table(&id) {
            Some(file) => file,
            None if wait == Wait::No => return Err(io::Error::from(ErrorKind::WouldBlock).into()),
            None => {
                let file = Arc::new(File::open(self.folder.path_of(self.info.id))?);
                descriptors.insert_for_table(id, Arc::clone(&file));
                file
            }
        };
        let mut bytes = vec![0; handle.size() as usize];
        read_at(&file, &mut bytes, *handle.offset(), wait)?;
        let block = Block::from_reader(&mut &bytes[..], compression)?;
        match block.header.block_type == kind {
            true => Ok(block),
            false => Err(io::Error::new(ErrorKind::InvalidData, "a block is misplaced").into()),
        }
    }

    /// Ends after the first error, which tells how far the damage reaches.
    pub fn range(&self, start: &[u8], end: &[u8], caching: Caching) -> Entries<'static> {
        let id = self.info.id;
        let bounds = (Bound::Included(Slice::from(start)), Bound::Excluded(Slice::from(end)));
        let values = match caching {
            Caching::Cached => self.cached().map(|opened| opened.table.range(bounds)),
            Caching::Uncached => self.uncached().map(|table| table.range(bounds)),
        };
        let mut values = match values {
            Ok(values) => Some(values),
            Err(error) => return Box::new([Err(Damage::new(id, start, end, &error))].into_iter()),
        };
        let (start, end) = (Key::from_slice(start), Key::from_slice(end));
        let mut last = None::<Slice>;
        Box::new(std::iter::from_fn(move || match values.as_mut()?.next()? {
            Ok(value) => {
                last = Some(value.key.user_key.clone());
                Some(Ok(entry(value)))
            }
            Err(error) => {
                let from = last.as_deref().map_or_else(|| start.clone(), successor);
                let mut values = values.take()?;
                // The library looks into one block more than it needs.
                if from >= end {
                    return None;
                }
                let next = values.by_ref().take(MAX_BAD_BLOCKS).find_map(Result::ok);
                let to = next.as_ref().map_or(&end[..], |next| &next.key.user_key);
                let mut damage = Damage::new(id, &from, to, &error);
                // If no key is left out, a second try may have worked.
                damage.is_lasting &= from[..] < *to;
                Some(Err(damage))
            }
        }))
    }

    /// Whether the file has the checksum that it was written with. Unlike reading its records, this
    /// covers the filter.
    pub fn matches_checksum(&self) -> io::Result<bool> {
        let mut file = File::open(self.folder.path_of(self.info.id))?;
        let mut hasher = xxhash_rust::xxh3::Xxh3::new();
        io::copy(&mut file, &mut hasher)?;
        Ok(hasher.digest128() == self.info.checksum)
    }

    /// The next read opens it again.
    pub fn close(&self) {
        self.opened.store(None);
    }

    fn cached(&self) -> lsm_tree::Result<Arc<Opened>> {
        if let Some(opened) = self.opened.load_full() {
            return Ok(opened);
        }
        let TableFolder { blocks, descriptors, .. } = &*self.folder;
        let open =
            |pins_filter| self.open(blocks.load_full(), Some(Arc::clone(descriptors)), pins_filter);
        let table = open(self.info.is_fresh).or_else(|_damaged_filter| open(false))?;
        let top = |handle| {
            let block = self.read_block(handle, BlockType::Index, CompressionType::None, Wait::Yes);
            block.map(IndexBlock::new)
        };
        let index = top(table.regions.tli)?;
        let filter_index = table.regions.filter_tli.map(top).transpose()?;
        let opened = Arc::new(Opened { table, index, filter_index });
        self.opened.store(Some(Arc::clone(&opened)));
        Ok(opened)
    }

    fn uncached(&self) -> lsm_tree::Result<lsm_tree::Table> {
        static NO_CACHE: OnceLock<Arc<Cache>> = OnceLock::new();
        let cache = NO_CACHE.get_or_init(|| Arc::new(Cache::with_capacity_bytes(0)));
        self.open(Arc::clone(cache), None, false)
    }

    fn open(
        &self,
        cache: Arc<Cache>,
        descriptors: Option<Arc<DescriptorTable>>,
        pins_filter: bool,
    ) -> lsm_tree::Result<lsm_tree::Table> {
        let (path, unused) = (self.folder.path_of(self.info.id), Checksum::from_raw(0));
        let table =
            lsm_tree::Table::recover(path, unused, 0, 0, cache, descriptors, pins_filter, true)?;
        // The caches know a table by the id that is inside its file.
        match table.id() == self.info.id {
            true => Ok(table),
            false => {
                Err(io::Error::new(ErrorKind::InvalidData, "it is another table's file").into())
            }
        }
    }
}

impl Drop for Table {
    fn drop(&mut self) {
        if *self.is_obsolete.get_mut() {
            self.folder.descriptors.remove_for_table(&(0, self.info.id).into());
            // A file that stays is removed by the next start.
            let _ = self.folder.files.remove(&self.folder.path_of(self.info.id));
        }
    }
}

fn entry(value: InternalValue) -> Entry {
    let is_deletion = value.is_tombstone();
    (value.key.user_key, (!is_deletion).then_some(value.value))
}

/// Dropping it unfinished removes its file.
pub struct TableWriter {
    /// `None` while the first records are being gathered in `sample`.
    writer: Option<lsm_tree::table::Writer>,
    sample: Vec<Entry>,
    always_compresses: bool,
    folder: Arc<TableFolder>,
    info: TableInfo,
    bounds: Option<(Slice, Slice)>,
    is_finished: bool,
}

/// A new table, its first key, and the key just after its last.
pub type Written = (Arc<Table>, Key, Key);

impl TableWriter {
    pub fn new(folder: &Arc<TableFolder>, is_fresh: bool) -> Self {
        let id = folder.next_id.fetch_add(1, Relaxed);
        let info = TableInfo { id, is_fresh, ..TableInfo::default() };
        let (folder, sample) = (Arc::clone(folder), Vec::new());
        Self {
            writer: None,
            sample,
            always_compresses: false,
            folder,
            info,
            bounds: None,
            is_finished: false,
        }
    }

    /// For a table whose size must not depend on what its first records are like.
    pub fn compressed(folder: &Arc<TableFolder>) -> Self {
        let mut writer = Self::new(folder, false);
        writer.always_compresses = true;
        writer
    }

    pub fn data_bytes(&self) -> u64 {
        self.info.data_bytes
    }

    /// Keys must come in rising order.
    pub fn write(&mut self, (key, value): Entry) -> io::Result<()> {
        self.info.records += 1;
        self.info.deletions += u64::from(value.is_none());
        self.info.data_bytes += (key.len() + value.as_ref().map_or(0, |value| value.len())) as u64;
        self.bounds.get_or_insert_with(|| (key.clone(), key.clone())).1 = key.clone();
        if let Some(writer) = &mut self.writer {
            return append(writer, (key, value));
        }
        self.sample.push((key, value));
        if self.info.data_bytes >= compression::SAMPLE_BYTES {
            self.writer = Some(self.start_file()?);
        }
        Ok(())
    }

    /// Syncs the file and its name. The table starts out obsolete, as no manifest lists it yet.
    pub fn finish(mut self) -> io::Result<Option<Written>> {
        let Some((first, last)) = self.bounds.take() else { return Ok(None) };
        let writer = self.writer.take().map_or_else(|| self.start_file(), Ok)?;
        let checksum = writer.finish().map_err(to_io)?.map(|(_, checksum)| checksum.into_u128());
        let path = self.folder.path_of(self.info.id);
        self.folder.files.table_was_written(&path)?;
        self.info.file_bytes = std::fs::metadata(path)?.len();
        self.info.checksum = checksum.unwrap_or_default();
        self.is_finished = true;
        let table = Table::new(&self.folder, self.info);
        table.set_obsolete(true);
        Ok(Some((table, Key::from_slice(&first), successor(&last))))
    }

    fn start_file(&mut self) -> io::Result<lsm_tree::table::Writer> {
        let TableInfo { id, is_fresh, .. } = self.info;
        let writer = lsm_tree::table::Writer::new(self.folder.path_of(id), id, 0).map_err(to_io)?;
        // Unless it is in parts, a filter or index is read whole for each lookup that finds it
        // uncached.
        let mut writer =
            writer.use_data_block_restart_interval(RESTART_INTERVAL).use_partitioned_index();
        if !is_fresh {
            writer = writer.use_partitioned_filter();
        }
        if self.always_compresses || !is_fresh && compression::is_worthwhile(&self.sample) {
            writer = writer.use_data_block_compression(CompressionType::Lz4);
        }
        self.sample.drain(..).try_for_each(|entry| append(&mut writer, entry))?;
        Ok(writer)
    }
}

fn append(writer: &mut lsm_tree::table::Writer, (key, value): Entry) -> io::Result<()> {
    let kind = if value.is_some() { ValueType::Value } else { ValueType::Tombstone };
    // A table has one version of each record, so all get the same number.
    let value = InternalValue::from_components(key, value.unwrap_or_default(), 0, kind);
    writer.write(value).map_err(to_io)
}

impl Drop for TableWriter {
    fn drop(&mut self) {
        if !self.is_finished {
            // There may be no file. One that stays is removed by the next start.
            let _ = self.folder.files.remove(&self.folder.path_of(self.info.id));
        }
    }
}

fn to_io(error: lsm_tree::Error) -> io::Error {
    match error {
        lsm_tree::Error::Io(error) => error,
        other => io::Error::other(other),
    }
}
