//! Counts the writes to an agent's store, which is how the agent notices that its cluster was restored from a backup.

use super::{Accepted, Doubt};

/// What one process knows of the writes to its store.
#[derive(Clone, Debug, Default)]
pub struct Writes {
    /// No count is used twice, so a backup has a lower count than any write that came after it.
    highest: u64,
    /// The store may not have what the process has in memory.
    may_differ: bool,
}

impl Writes {
    /// Adds a doubt to what was read, if that is known to be less than was once accepted.
    ///
    /// `counted` is the last count that was noted outside the cluster. `is_whole` is false if a part is missing.
    pub fn note_read(&mut self, stored: &mut Accepted, is_whole: bool, counted: u64) {
        if !is_whole || stored.writes < counted {
            stored.doubt = Some(Doubt::Restored);
            stored.writes = stored.writes.max(counted);
            // The doubt must be stored, since the next leader may have another state directory.
            self.may_differ = true;
        }
    }

    /// Whether `wanted` must be written to a store that is believed to have `believed`.
    pub fn is_needed(&self, believed: &Accepted, wanted: &Accepted) -> bool {
        self.may_differ || believed != wanted
    }

    /// Gives the next count to what is about to be written. A write that fails or is given up may still take effect.
    pub fn begin(&mut self, accepted: &mut Accepted) {
        self.highest = self.highest.max(accepted.writes) + 1;
        self.may_differ = true;
        accepted.writes = self.highest;
    }

    /// Notes that the API server has confirmed the write.
    pub fn confirm(&mut self) {
        self.may_differ = false;
    }
}

/// A Lease that nobody has renewed for a while may have come from a backup. The write that renews it destroys that
/// evidence, so the same write leaves a new mark on it, which stays.
impl Accepted {
    /// Adds a doubt to what was read from the store, if the Lease has been marked since that was written.
    pub fn check_lease_mark(&mut self, mark: Option<&str>) {
        if self.generation.is_some() && mark.is_some() && self.unattended_until.as_deref() != mark {
            self.doubt.get_or_insert(Doubt::Unattended);
        }
        self.note_lease_mark(mark);
    }

    /// Notes that the mark casts no further doubt on this, because it comes from the hub or from a leader's memory.
    pub fn note_lease_mark(&mut self, mark: Option<&str>) {
        if self.generation.is_some() {
            self.unattended_until = mark.map(str::to_owned);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn after_a_write_with_no_answer_the_next_is_needed_and_has_a_higher_count() {
        let in_memory = Accepted { halt: Some("a".into()), writes: 4, ..Accepted::default() };
        let mut writes = Writes::default();
        assert!(!writes.is_needed(&in_memory, &in_memory));

        let mut unanswered = Accepted { halt: None, ..in_memory.clone() };
        writes.begin(&mut unanswered);
        assert!(writes.is_needed(&in_memory, &in_memory));

        let mut next = in_memory.clone();
        writes.begin(&mut next);
        writes.confirm();
        assert!(next.writes > unanswered.writes);
        assert!(!writes.is_needed(&next, &next));
    }

    #[test]
    fn the_doubt_about_a_restored_store_is_to_be_stored() {
        let mut stored = Accepted { writes: 3, ..Accepted::default() };
        let mut writes = Writes::default();
        writes.note_read(&mut stored, true, 3);
        assert_eq!(stored.doubt, None);

        writes.note_read(&mut stored, true, 4);
        assert_eq!(stored.doubt, Some(Doubt::Restored));
        assert!(writes.is_needed(&stored, &stored));
    }
}
