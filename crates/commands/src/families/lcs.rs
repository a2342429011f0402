//! LCS, the longest common subsequence of two strings.

use rutile_data::Str;

use super::prelude::*;

/// Bytes that match without a gap, and where they start in each string.
struct Run {
    starts: [usize; 2],
    len: usize,
}

pub fn lcs(call: &mut Call, args: &mut Args) -> Result<Reply> {
    let entries = [call.entry(args.bytes()?)?, call.entry(args.bytes()?)?];
    let [Ok(first), Ok(second)] = entries.map(Str::of) else {
        return Err(Error::other("The specified keys must contain string values"));
    };
    let (mut len_only, mut indexes, mut with_len, mut min_len) = (false, false, false, 0);
    while let Some(word) = args.word() {
        match &*word {
            b"len" => len_only = true,
            b"idx" => indexes = true,
            b"withmatchlen" => with_len = true,
            b"minmatchlen" => min_len = args.int()?.max(0) as usize,
            _ => return Err(Error::SYNTAX),
        }
    }
    if len_only && indexes {
        return Err(Error::other("If you want both the length and indexes, please just use IDX."));
    }
    let cells = (first.len() + 1).saturating_mul(second.len() + 1);
    if cells > call.max_bulk_bytes() / size_of::<u32>() {
        return Err(Error::other(
            "Insufficient memory, transient memory for LCS exceeds proto-max-bulk-len",
        ));
    }
    call.txn.charge(cells as u64 / 256)?;
    let first = first.get(call.txn)?.unwrap_or_default();
    let runs = common_runs(&first, &second.get(call.txn)?.unwrap_or_default());

    let len: usize = runs.iter().map(|run| run.len).sum();
    if len_only {
        return Ok(len.into());
    }
    if !indexes {
        let bytes = runs.iter().rev().flat_map(|run| &first[run.starts[0]..][..run.len]);
        return Ok(Reply::Bulk(bytes.copied().collect()));
    }
    let matches = runs.iter().filter(|run| run.len >= min_len).map(|run| {
        let ranges = run.starts.map(|start| Reply::array([start, start + run.len - 1]));
        Reply::array(ranges.into_iter().chain(with_len.then(|| run.len.into())))
    });
    Ok(Reply::map([("matches", Reply::array(matches)), ("len", len.into())]))
}

/// The subsequence as runs, last first.
fn common_runs(first: &[u8], second: &[u8]) -> Vec<Run> {
    // The length of the longest subsequence for each pair of prefixes.
    let width = second.len() + 1;
    let mut best = vec![0u32; (first.len() + 1) * width];
    for (row, a) in first.iter().enumerate() {
        for (column, b) in second.iter().enumerate() {
            let corner = row * width + column;
            best[corner + width + 1] =
                if a == b { best[corner] + 1 } else { best[corner + 1].max(best[corner + width]) };
        }
    }
    let (mut runs, mut ends) = (Vec::<Run>::new(), [first.len(), second.len()]);
    while let [Some(row), Some(column)] = ends.map(|end| end.checked_sub(1)) {
        let corner = row * width + column;
        if first[row] != second[column] {
            // Of equally long subsequences, Redis gives the one found by shortening the second string.
            ends[usize::from(best[corner + 1] <= best[corner + width])] -= 1;
            continue;
        }
        let len = runs.pop_if(|run| run.starts == ends).map_or(1, |run| run.len + 1);
        ends = [row, column];
        runs.push(Run { starts: ends, len });
    }
    runs
}
