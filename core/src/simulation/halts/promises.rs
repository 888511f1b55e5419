//! When a cluster must stand still. This goes by what has happened, and not by what the agent believes.

use super::hub::Database;

#[derive(Default)]
struct Halt {
    /// The id of the generation for which an operator resumed.
    resumed_for: Option<usize>,
    /// The running process has been told of the halt.
    is_heard: bool,
    /// An agent has told the hub that it has stored the halt.
    is_confirmed: bool,
}

/// As [`Halt::resumed_for`], this lets the cluster run any generation.
const ANY_GENERATION: Option<usize> = Some(0);

#[derive(Default)]
pub struct Promises {
    /// Each halt's place is its id.
    halts: Vec<Halt>,
    /// The running process started from a store that had lost a confirmed write, and has stored no commit since.
    pub is_process_restored: bool,
    /// An agent has confirmed an order that said that the cluster needs adoption.
    pub knows_of_adoption: bool,
}

impl Promises {
    /// Returns the id of the new halt.
    pub fn note_halt(&mut self) -> usize {
        self.halts.push(Halt::default());
        self.halts.len() - 1
    }

    pub fn note_heard(&mut self, halt: usize) {
        self.halts[halt].is_heard = true;
    }

    pub fn note_confirmed(&mut self, halt: usize) {
        self.halts[halt].is_confirmed = true;
    }

    pub fn note_resume(&mut self, database: &Database) {
        for &halt in &database.halts {
            self.halts[halt].resumed_for.get_or_insert(database.generation_id());
        }
    }

    pub fn note_exit(&mut self) {
        for halt in &mut self.halts {
            halt.is_heard = false;
        }
    }

    /// The resumes since the backup are lost, and so are the halts, apart from the one that the cluster has stored.
    pub fn note_restored_database(&mut self, restored: &Database, stored_halt: Option<usize>) {
        self.knows_of_adoption = false;
        for (id, halt) in self.halts.iter_mut().enumerate() {
            let is_kept = restored.halts.contains(&id) || (halt.is_confirmed && stored_halt == Some(id));
            if halt.resumed_for.is_some() && restored.current_halt() == Some(id) {
                *halt = Halt::default();
            } else if halt.resumed_for.is_some() || !is_kept {
                halt.resumed_for = ANY_GENERATION;
            }
        }
    }

    /// A halt that only the cluster remembered is lost with it.
    pub fn note_restored_cluster(&mut self, database: &Database) {
        self.knows_of_adoption = false;
        for (id, halt) in self.halts.iter_mut().enumerate() {
            if !database.halts.contains(&id) {
                halt.resumed_for = ANY_GENERATION;
            }
        }
    }

    pub fn assert_may_act_on(&self, generation_id: usize) {
        assert!(!self.is_process_restored, "the cluster acts on a restored store");
        assert!(!self.knows_of_adoption, "the cluster acts before it is adopted");
        for halt in self.halts.iter().filter(|halt| halt.is_heard || halt.is_confirmed) {
            let resumed_for = halt.resumed_for.expect("the cluster acts under a halt");
            assert!(generation_id >= resumed_for, "the cluster acts on policies from before the resume");
        }
    }
}
