//! A model of an agent's process. It has the tasks of the real one, and each step lets one of them go on.

use std::collections::VecDeque;

use super::{Flaw, hub::Message};
use crate::{
    permits::Terms,
    sync::{Accepted, Doubt, Generation, Order, Prerequisite, StopReasons, Writes},
};

/// What a task wants to have in the store.
#[derive(Debug)]
pub enum Change {
    /// The order is stored next.
    Doubt(Doubt, Order),
    Order(Order),
    Commit(Generation),
    /// The store is to have what the process has in memory.
    Repair,
}

/// The agent's end of a session.
#[derive(Default)]
struct Session {
    has_received_commit: bool,
    /// A newer order replaces one that has not been taken up.
    new_order: Option<Order>,
    /// An order, and the number of the generation that it waits for.
    waiting_order: Option<(Order, u64)>,
    commits: VecDeque<Generation>,
    committed: Option<u64>,
}

pub struct Process {
    flaw: Option<Flaw>,
    pub accepted: Accepted,
    /// The mark that the process writes on the Lease.
    pub lease_mark: Option<String>,
    stop_reasons: StopReasons,
    writes: Writes,
    session: Session,
    /// The tasks that wait for the store. The first one has it.
    changes: VecDeque<Change>,
    /// What the first of them has sent to the API server.
    pub unanswered: Option<Accepted>,
}

impl Process {
    pub fn start(stored: Option<&Accepted>, counted: u64, lease_mark: Option<String>, flaw: Option<Flaw>) -> Self {
        let mut process = Self {
            flaw,
            accepted: Accepted::default(),
            lease_mark,
            stop_reasons: StopReasons::default(),
            writes: Writes::default(),
            session: Session::default(),
            changes: VecDeque::new(),
            unanswered: None,
        };
        process.accepted = process.read(stored, counted);
        if flaw != Some(Flaw::IgnoresAnUnattendedLease) {
            process.accepted.check_lease_mark(process.lease_mark.as_deref());
        }
        process
    }

    fn read(&mut self, stored: Option<&Accepted>, counted: u64) -> Accepted {
        let Some(mut stored) = stored.cloned() else { return Accepted { writes: counted, ..Accepted::default() } };
        if self.flaw != Some(Flaw::IgnoresTheCountOfWrites) {
            self.writes.note_read(&mut stored, true, counted);
        }
        if self.flaw == Some(Flaw::LeavesTheDoubtUnstored) {
            self.writes.confirm();
        }
        stored
    }

    /// The generation whose policies the process runs. It does so with no hub too.
    pub fn acts_on(&self) -> Option<&Generation> {
        self.accepted.generation.as_ref().filter(|_| self.stop_reasons.cause(&self.accepted).is_none())
    }

    pub fn hear(&mut self, message: Message) {
        match message {
            Message::Order(mut order) => {
                order.needs_adoption &= self.flaw != Some(Flaw::IgnoresAdoption);
                self.stop_reasons.hear_order(&order, &self.accepted, self.session.has_received_commit);
                self.session.new_order = Some(order);
            }
            Message::Commit(generation) => {
                self.session.has_received_commit = true;
                self.session.commits.push_back(generation);
            }
        }
    }

    pub fn take_up_order(&mut self) {
        if self.changes.iter().any(|change| matches!(change, Change::Doubt(..) | Change::Order(_))) {
            return;
        }
        let session = &mut self.session;
        if let Some((order, _)) = session.waiting_order.take_if(|(_, number)| session.committed >= Some(*number)) {
            self.changes.push_back(Change::Order(order));
            return;
        }
        let Some(order) = session.new_order.take() else { return };
        session.waiting_order = None;
        match self.stop_reasons.prerequisite(&order, &self.accepted, session.has_received_commit) {
            Some(Prerequisite::Doubt(doubt)) => {
                self.stop_reasons.hear_doubt(doubt);
                self.changes.push_back(Change::Doubt(doubt, order));
            }
            Some(Prerequisite::Generation(number)) if self.flaw != Some(Flaw::ResumesWithoutItsGeneration) => {
                session.waiting_order = Some((order, number));
            }
            Some(Prerequisite::Generation(_)) | None => self.changes.push_back(Change::Order(order)),
        }
    }

    pub fn take_up_commit(&mut self) {
        if !self.changes.iter().any(|change| matches!(change, Change::Commit(_))) {
            self.changes.extend(self.session.commits.pop_front().map(Change::Commit));
        }
    }

    pub fn take_up_repair(&mut self) {
        if !self.changes.iter().any(|change| matches!(change, Change::Repair)) {
            self.changes.push_back(Change::Repair);
        }
    }

    /// How many changes wait to be stored.
    pub fn backlog(&self) -> usize {
        self.session.commits.len() + self.changes.len()
    }

    pub fn current_change(&self) -> Option<&Change> {
        self.changes.front()
    }

    /// Sends the write that the first change needs. If it needs none, the change is done, and is returned.
    pub fn begin_write(&mut self, stored: Option<&Accepted>, counted: u64) -> Option<Change> {
        let change = self.changes.front()?;
        let mut wanted = self.accepted.clone();
        let mut read = None;
        match change {
            Change::Doubt(doubt, _) => wanted.doubt = Some(*doubt),
            Change::Order(order) => wanted.halt.clone_from(&order.halt),
            Change::Commit(generation) => {
                wanted.commit(generation.clone(), Terms::default(), &[], |_| false);
                wanted.note_lease_mark(self.lease_mark.as_deref());
                if self.flaw != Some(Flaw::CommitsWithoutTheHeardHalt) {
                    self.stop_reasons.add_halt_to(&mut wanted);
                }
            }
            Change::Repair => {
                wanted.note_lease_mark(self.lease_mark.as_deref());
                read = Some(self.read(stored, counted));
            }
        }
        if !self.writes.is_needed(read.as_ref().unwrap_or(&self.accepted), &wanted) {
            return self.finish_change();
        }
        self.writes.begin(&mut wanted);
        self.unanswered = Some(wanted);
        None
    }

    pub fn hear_that_write_succeeded(&mut self) -> Option<Change> {
        self.accepted = self.unanswered.take()?;
        self.writes.confirm();
        self.finish_change()
    }

    fn finish_change(&mut self) -> Option<Change> {
        let change = self.changes.pop_front()?;
        match &change {
            Change::Doubt(_, order) => self.changes.push_back(Change::Order(order.clone())),
            Change::Order(order) => self.stop_reasons.note_stored_order(order),
            Change::Commit(generation) => {
                self.stop_reasons.note_stored_commit();
                self.session.committed = Some(generation.number);
            }
            Change::Repair => {}
        }
        Some(change)
    }

    /// The session ends next.
    pub fn hear_that_write_failed(&mut self) {
        if matches!(self.current_change(), Some(Change::Commit(_))) {
            self.stop_reasons.hear_doubt(Doubt::Unstored);
        }
    }

    /// Gives up whatever was being stored.
    pub fn end_session(&mut self) {
        if self.unanswered.take().is_some() && self.flaw == Some(Flaw::TakesAnUnansweredWriteForUndone) {
            self.writes = Writes::default();
        }
        self.changes.clear();
        self.session = Session::default();
    }
}
