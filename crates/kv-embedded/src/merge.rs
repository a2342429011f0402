//! Merges sorted sources into one, in which the newest source has the last word on each key.

/// A key, and its value or `None` for a deletion.
pub type Entry<K, V> = (K, Option<V>);

pub struct Merge<I, K, V> {
    /// Newest first, each with its next entry. A source that has ended is removed.
    sources: Vec<(I, Option<Entry<K, V>>)>,
}

impl<I, K, V> Merge<I, K, V> {
    pub fn new(newest_first: impl IntoIterator<Item = I>) -> Self {
        Self { sources: newest_first.into_iter().map(|source| (source, None)).collect() }
    }
}

impl<I, K, V, E> Iterator for Merge<I, K, V>
where
    I: Iterator<Item = Result<Entry<K, V>, E>>,
    K: AsRef<[u8]>,
{
    type Item = I::Item;

    /// A source is read only when its next entry is needed. So one that fails further on does not
    /// fail a reader that stops before there.
    fn next(&mut self) -> Option<Self::Item> {
        let mut index = 0;
        while let Some((source, head)) = self.sources.get_mut(index) {
            if head.is_none() {
                match source.next() {
                    Some(Ok(entry)) => *head = Some(entry),
                    Some(Err(error)) => return Some(Err(error)),
                    None => {
                        self.sources.remove(index);
                        continue;
                    }
                }
            }
            index += 1;
        }
        let heads = self.sources.iter().enumerate();
        let keys = heads.filter_map(|(index, (_, head))| Some((head.as_ref()?.0.as_ref(), index)));
        let (_, newest) = keys.min()?;
        let entry = self.sources[newest].1.take()?;
        for (_, older) in &mut self.sources[newest + 1..] {
            older.take_if(|(key, _)| key.as_ref() == entry.0.as_ref());
        }
        Some(Ok(entry))
    }
}
