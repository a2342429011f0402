//! The limits on a path, each at its edge. The transcripts cover what paths mean.

use rutile_data::json::Document;
use rutile_data::{Layout, Txn};
use rutile_kv::memory::Memory;
use rutile_kv::{Clock, Store};

use super::parser::{MAX_NESTING, MAX_PARTS};
use super::pattern::MAX_PATTERN_BYTES;
use super::*;

/// The number of matches, or the error. With `is_verbatim` the path is a master's.
fn count(document: &str, path: &str, is_verbatim: bool) -> std::result::Result<usize, String> {
    let store = Memory::new(Clock::manual(1));
    let layout = Layout::open_or_initialize(&store).unwrap();
    let transaction = store.begin(&[]).unwrap();
    let txn = &mut Txn::new(&*transaction, layout, Some(0)).unwrap();
    let mut stored = Document::open(txn, 0, &"key".into()).unwrap();
    stored.set(txn, &[], &Node::parse(document, None).unwrap()).unwrap();
    let search = |txn: &mut Txn| Search::new(txn, &stored).located(&Path(path).parse()?);
    match if is_verbatim { txn.verbatim(search) } else { search(txn) } {
        Ok(matches) => Ok(matches.len()),
        Err(Error::Reply(text)) => Err(String::from_utf8_lossy(&text).into()),
        Err(error) => panic!("{error:?}"),
    }
}

fn assert_refused(document: &str, path: &str, cause: &str) {
    let result = count(document, path, false);
    assert!(result.as_ref().is_err_and(|text| text.contains(cause)), "{path:.80}: {result:?}");
}

fn nested(depth: usize) -> String {
    ["[".repeat(depth), "1".into(), "]".repeat(depth)].concat()
}

#[test]
fn filters_and_parentheses_nest_up_to_the_limit() {
    let grouped = |depth: usize| format!("$[?{}@{}]", "(".repeat(depth - 1), ")".repeat(depth - 1));
    let filtered = |depth: usize| format!("${}{}", "[?@".repeat(depth), "]".repeat(depth));
    for path in [grouped, filtered] {
        assert_eq!(count(&nested(127), &path(MAX_NESTING), false), Ok(1));
        assert_refused("[1]", &path(MAX_NESTING + 1), "32 deep");
        assert_refused("[1]", &path(1_000_000), "32 deep");
    }
}

#[test]
fn a_path_has_parts_up_to_the_limit() {
    let chained = |parts: usize| format!("${}", ".a".repeat(parts));
    let listed = |parts: usize| format!("$[{}]", vec!["5"; parts].join(","));
    let joined = |parts: usize| format!("$[?{}]", vec!["@"; parts - 1].join("&&"));
    for path in [chained, listed, joined] {
        assert_eq!(count("[]", &path(MAX_PARTS), false), Ok(0));
        assert_refused("[]", &path(MAX_PARTS + 1), "65536 parts");
    }
}

#[test]
fn a_path_that_multiplies_its_work_is_refused_unless_it_is_a_masters() {
    assert_eq!(count(&nested(18), "$..*..*..*", false), Ok(18 * 17 * 16 / 6));
    // These are within the steps, but would change each of 58 values hundreds of times.
    assert_refused(&nested(60), "$..*..*..*", "too costly");
    assert_eq!(count(&nested(60), "$..*..*..*", true), Ok(60 * 59 * 58 / 6));
    assert_refused(&nested(127), "$..*..*..*..*..*..*", "too costly");
    assert_refused(&nested(40), &format!("${}.a", "[0,0]".repeat(39)), "too costly");
    assert_refused(&nested(127), "$..[?@..[?@..[?@..[?@..[?@..a]]]]]", "too costly");
    let wide = format!("[{}]", vec!["1"; 1000].join(","));
    assert_refused(&wide, "$[?$[*]<0]", "too costly");
    assert_eq!(count(&wide, "$[?$[*]<0]", true), Ok(0));
}

#[test]
fn a_document_can_be_searched_through_however_many_values_it_has() {
    let flags = format!("[{}]", vec!["[1,2,3,4,5,6,7,8,9]"; 100_000].join(","));
    assert_eq!(count(&flags, "$..*", false), Ok(1_000_000));
}

#[test]
fn a_regular_expression_is_refused_by_its_length_and_by_its_worst_case() {
    let matching = |pattern: &str| format!("$[?@=~'{pattern}']");
    assert_eq!(count(r#"["b"]"#, &matching(&"a".repeat(MAX_PATTERN_BYTES)), false), Ok(0));
    assert_refused(r#"["b"]"#, &matching(&"a".repeat(MAX_PATTERN_BYTES + 1)), "4096 bytes");
    assert_refused(r#"["b"]"#, &matching("((a{1000}){1000}){1000}"), "too costly");
    let long = format!("[\"{}\"]", "ab".repeat(500_000));
    assert_eq!(count(&long, &matching("(?i)^A.*B$"), false), Ok(1));
    assert_refused(&long, &matching("a[ab]{2000}c"), "too costly");
}
