//! Matching class names between models and datasets that spell them differently.

use std::collections::HashMap;

/// The classes that PASCAL VOC and COCO name differently, beyond case and separators: VOC's name, then COCO's.
const SYNONYMS: [(&str, &str); 4] =
    [("aeroplane", "airplane"), ("motorbike", "motorcycle"), ("sofa", "couch"), ("tvmonitor", "tv")];

/// The key that all spellings of a class share: lower case, without separators between words.
fn normalize_name(name: &str) -> String {
    let characters: Vec<_> = name.trim().to_lowercase().chars().collect();
    // A separator counts unless it is between letters: `-1` is not `1`, and `1-2` is not `12`.
    let is_word_separator = |index: usize| {
        matches!(characters[index], ' ' | '_' | '-')
            && [index.wrapping_sub(1), index + 1]
                .iter()
                .all(|&neighbour| characters.get(neighbour).is_some_and(|other| other.is_alphabetic()))
    };
    let key: String = (0..characters.len())
        .filter(|&index| !is_word_separator(index))
        .map(|index| characters[index])
        .collect();
    SYNONYMS.iter().find(|(voc, _)| *voc == key).map_or(key, |(_, coco)| (*coco).to_owned())
}

/// For each of `names`, the index of the same class in `candidates`. No candidate is matched twice.
///
/// Equal names match first. The others match if they differ only in case, in the separators between words, or as
/// VOC's and COCO's names do. So where one list has both `a` and `A`, they stay two classes.
pub fn match_names(names: &[String], candidates: &[String]) -> Vec<Option<usize>> {
    let mut by_name: HashMap<_, _> = candidates.iter().zip(0..).collect();
    let exact: Vec<Option<usize>> = names.iter().map(|name| by_name.remove(name)).collect();
    let unmatched = candidates.iter().enumerate().rev().filter(|(_, name)| by_name.contains_key(name));
    let mut by_key: HashMap<_, _> = unmatched.map(|(index, name)| (normalize_name(name), index)).collect();
    exact
        .into_iter()
        .zip(names)
        .map(|(index, name)| index.or_else(|| by_key.remove(&normalize_name(name))))
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn match_lists(names: &str, candidates: &str) -> Vec<Option<usize>> {
        let [names, candidates] =
            [names, candidates].map(|list| Vec::from_iter(list.split(',').map(String::from)));
        match_names(&names, &candidates)
    }

    #[test]
    fn voc_names_match_coco_names() {
        let matched = match_lists(
            "aeroplane,diningtable,motorbike,pottedplant,sofa,tvmonitor,cow",
            "tv,couch,potted plant,motorcycle,dining table,airplane,cup",
        );
        assert_eq!(matched, [Some(5), Some(4), Some(3), Some(2), Some(1), Some(0), None]);
    }

    #[test]
    fn case_is_ignored_unless_a_list_distinguishes_by_it() {
        assert_eq!(match_lists("Car,ÖL,traffic_light", "öl,car,Traffic Light"), [Some(1), Some(0), Some(2)]);
        assert_eq!(match_lists("a,A", "A,a"), [Some(1), Some(0)]);
        assert_eq!(match_lists("a,A", "A"), [None, Some(0)]);
    }

    #[test]
    fn separators_in_numbers_are_significant() {
        assert_eq!(match_lists("-1,1-2,A-", "1,12,A"), [None; 3]);
    }
}
