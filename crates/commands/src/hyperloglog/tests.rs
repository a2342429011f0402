use super::*;

fn filled(elements: Range<u32>, max_sparse_bytes: usize) -> Sketch {
    let mut sketch = Sketch::default();
    for element in elements {
        sketch.add(&element.to_be_bytes(), max_sparse_bytes).unwrap();
    }
    sketch
}

fn registers(sketch: &Sketch) -> Result<Vec<u8>, Damaged> {
    let mut union = Union::default();
    union.include(sketch).map(|()| union.registers)
}

#[test]
fn both_encodings_hold_the_registers_of_a_plain_array() {
    let mut expected = vec![0; REGISTERS];
    for (index, rank) in (0..8000u32).map(|element| estimate::observe(&element.to_be_bytes())) {
        expected[index] = expected[index].max(rank);
    }
    for (max_sparse_bytes, is_dense) in [(0, true), (3000, true), (usize::MAX, false)] {
        let sketch = filled(0..8000, max_sparse_bytes);
        assert_eq!(sketch.is_dense(), is_dense);
        assert_eq!(registers(&sketch).unwrap(), expected);
    }
}

#[test]
fn a_rank_too_high_for_a_run_makes_the_string_dense() {
    for (rank, is_dense) in [(32, false), (33, true)] {
        let mut sketch = Sketch::default();
        assert_eq!(sketch.raise(REGISTERS - 1, rank, usize::MAX), Ok(true));
        assert_eq!(sketch.is_dense(), is_dense);
        assert_eq!(registers(&sketch).unwrap().last(), Some(&rank));
    }
}

#[test]
fn a_changed_byte_is_refused_or_leaves_a_string_that_still_works() {
    let sound = filled(0..6, usize::MAX).into_bytes();
    let mut refused = 0;
    for (at, byte) in (0..sound.len()).flat_map(|at| (0..=u8::MAX).map(move |byte| (at, byte))) {
        let mut bytes = sound.clone();
        bytes[at] = byte;
        let Some(mut sketch) = Sketch::decode(bytes) else { continue };
        let was_sound = registers(&sketch).is_ok();
        for max_sparse_bytes in [usize::MAX, 0] {
            let before = sketch.clone();
            if sketch.add(&[byte, max_sparse_bytes as u8], max_sparse_bytes).is_err() {
                assert!(!was_sound && sketch == before);
            }
            assert_eq!(registers(&sketch).is_ok(), was_sound);
        }
        refused += usize::from(!was_sound);
    }
    assert!(refused > 0);
}

#[test]
fn a_string_cut_short_is_refused() {
    let sound = filled(0..6, usize::MAX).into_bytes();
    for len in 0..sound.len() {
        let count = Sketch::decode(sound[..len].to_vec()).map(|mut cut| cut.refresh_estimate());
        assert_eq!(count, (len >= HEADER_BYTES).then_some(Err(Damaged)));
    }
}
