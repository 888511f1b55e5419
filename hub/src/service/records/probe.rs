//! Chooses the parts of a search that are worth looking up in the index of trigrams.
//!
//! In a search for `report-4271938` among names like `nightly-report-N`, the index entries for `report` list nearly every
//! record. Reading them takes far longer than checking the few records that have `-4271938`.

/// A smaller sample says too little, and comes from a history that is quickly searched anyway.
const SMALLEST_SAMPLE: usize = 200;
/// A trigram is common if one name in this many has it.
const COMMON_ONE_IN: usize = 10;
/// Each record that has the parts is read and checked, so at most one name in this many may have them.
const RARE_ONE_IN: usize = 1000;

/// Returns parts of `text` that few of the sampled names have, or `None` if it is best to look up the whole text.
pub(super) fn rare_parts(text: &str, sample: &[String]) -> Option<Vec<String>> {
    if sample.len() < SMALLEST_SAMPLE {
        return None;
    }
    let characters: Vec<char> = text.chars().collect();
    let mut is_kept = vec![false; characters.len()];
    for (start, window) in characters.windows(3).enumerate() {
        let trigram = String::from_iter(window);
        let names_with_it = sample.iter().filter(|name| name.contains(&trigram)).count();
        if names_with_it * COMMON_ONE_IN < sample.len() {
            is_kept[start..start + 3].fill(true);
        }
    }
    let mut parts = vec![String::new()];
    for (character, is_kept) in characters.into_iter().zip(is_kept) {
        match parts.last_mut() {
            Some(part) if is_kept => part.push(character),
            _ => parts.push(String::new()),
        }
    }
    parts.retain(|part| can_be_looked_up(part));
    let names_with_all = sample.iter().filter(|name| parts.iter().all(|part| name.contains(part.as_str()))).count();
    (names_with_all * RARE_ONE_IN <= sample.len()).then_some(parts)
}

/// pg_trgm indexes only letters and digits.
fn can_be_looked_up(part: &str) -> bool {
    part.split(|character: char| !character.is_ascii_alphanumeric()).any(|word| word.len() >= 3)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn reports(count: usize) -> Vec<String> {
        (0..count).map(|n| format!("team-{}/nightly-report-{}", n % 199, 1_000_000 + n * 3001)).collect()
    }

    #[test]
    fn what_most_names_have_is_left_out() {
        let sample = reports(3000);
        let cases = [
            ("report-4271938", "-4271938"),
            ("nightly-report-9999999", "-9999999"),
            ("report-größe-4271938", "t-größe-4271938"),
        ];
        for (text, expected) in cases {
            assert_eq!(rare_parts(text, &sample).unwrap(), [expected]);
        }
    }

    #[test]
    fn the_whole_text_is_looked_up_unless_a_rare_part_is_left() {
        let sample = reports(3000);
        for text in ["report", "report-42", "team-123", "42", ""] {
            assert_eq!(rare_parts(text, &sample), None, "{text}");
        }
        assert_eq!(rare_parts("report-4271938", &reports(20)), None);
    }
}
