//! Memory planning: tensors that are never alive together share their bytes of the arena.

use std::cmp::Reverse;
use std::ops::Range;

use crate::program::{ALIGNMENT, Location, ProgramData};

/// Gives each temporary tensor the lowest offset that is free throughout its lifetime, largest tensors first.
pub(super) fn assign_offsets(program: &mut ProgramData, reuse_delay: usize) {
    let mut lifetimes: Vec<Option<Range<usize>>> = vec![None; program.tensors.len()];
    for (time, instruction) in program.forward.iter().chain(&program.backward).enumerate() {
        let span = program.joined.iter().find(|span| span.contains(&time)).cloned().unwrap_or(time..time + 1);
        for tensor in instruction.reads().into_iter().chain(instruction.writes()) {
            lifetimes[tensor.0].get_or_insert(span.clone()).end = span.end.saturating_add(reuse_delay);
        }
    }
    for instruction in program.joined.iter().flat_map(|span| &program.forward[span.start + 1..span.end]) {
        lifetimes[instruction.inputs[0].tensor.0] = None;
    }
    let mut unassigned: Vec<_> = (lifetimes.into_iter().enumerate())
        .filter(|&(index, _)| matches!(program.tensors[index].location, Location::Arena(_)))
        .filter_map(|(index, lifetime)| Some((index, lifetime?)))
        .collect();
    unassigned.sort_by_key(|&(index, _)| Reverse(program.tensors[index].bytes()));

    // Bytes and life, ordered by first byte.
    let mut assigned: Vec<(Range<usize>, Range<usize>)> = Vec::new();
    for (index, lifetime) in unassigned {
        let size = program.tensors[index].bytes().next_multiple_of(ALIGNMENT);
        let mut start = 0;
        for (bytes, _) in
            assigned.iter().filter(|(_, other)| other.start < lifetime.end && lifetime.start < other.end)
        {
            if start + size <= bytes.start {
                break;
            }
            start = start.max(bytes.end);
        }
        program.tensors[index].location = Location::Arena(start);
        program.arena_bytes = program.arena_bytes.max(start + size);
        assigned.insert(
            assigned.partition_point(|(bytes, _)| bytes.start <= start),
            (start..start + size, lifetime),
        );
    }
}
