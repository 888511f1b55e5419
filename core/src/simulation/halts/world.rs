//! A model of one cluster, its agent and its hub, and of everything that can happen to them.

use fastrand::Rng;

use super::{
    Flaw,
    agent::{Change, Process},
    hub::{Database, Message, Session, id_of},
    promises::Promises,
};
use crate::{
    simulation::seeds::{Tally, trace},
    sync::Accepted,
};

#[derive(Clone, Copy, Debug)]
pub enum Step {
    /// The agent starts if it is not running, and otherwise connects if it has no session.
    Connect,
    RenewLease,
    SendOrder,
    Deliver,
    Hear,
    TakeUpOrder,
    TakeUpCommit,
    /// A write is sent, or else the one that was sent succeeds.
    Write,
    Repair,
    Edit,
    Halt,
    Resume,
    Adopt,
    DropLink,
    FailWrite,
    Crash,
    /// The agent's pod is replaced, and its state directory is lost.
    ReplacePod,
    BackUpCluster,
    RestoreCluster,
    BackUpDatabase,
    RestoreDatabase,
}

impl Step {
    pub const PROGRESS: [Self; 10] = [
        Self::Connect,
        Self::RenewLease,
        Self::SendOrder,
        Self::Deliver,
        Self::Hear,
        Self::Hear,
        Self::TakeUpOrder,
        Self::TakeUpCommit,
        Self::Write,
        Self::Write,
    ];
    pub const DISTURBANCES: [Self; 15] = [
        Self::Repair,
        Self::Edit,
        Self::Edit,
        Self::Halt,
        Self::Halt,
        Self::Resume,
        Self::Adopt,
        Self::DropLink,
        Self::FailWrite,
        Self::Crash,
        Self::ReplacePod,
        Self::BackUpCluster,
        Self::RestoreCluster,
        Self::BackUpDatabase,
        Self::RestoreDatabase,
    ];
}

/// What a backup of the cluster holds.
#[derive(Clone, Default)]
struct Etcd {
    store: Option<Accepted>,
    /// No agent has renewed the Lease for two minutes.
    is_unattended: bool,
    lease_mark: Option<String>,
    /// The store has lost a write that the API server had confirmed.
    has_lost_write: bool,
}

#[derive(Default)]
struct ClusterBackup {
    etcd: Etcd,
    confirmed_writes: u64,
    /// The pod that the agent has now is the one that it had then.
    is_of_this_pod: bool,
}

#[derive(Default)]
struct Counts {
    resumes: u64,
    restored_starts: u64,
    lease_marks: u64,
    adoptions: u64,
    unanswered_writes: u64,
}

/// An agent notices a restore by its state directory or by an unattended Lease, and nothing is promised of a restore
/// that leaves neither. So if the Lease has not shown a restore and the state directory cannot, this model lets two
/// minutes pass before the next agent starts.
pub struct World {
    pub random: Rng,
    flaw: Option<Flaw>,
    /// This is outside the database, so that no id is given twice after a restore.
    last_generation_id: usize,
    database: Database,
    database_backup: Database,
    session: Option<Session>,
    etcd: Etcd,
    cluster_backup: ClusterBackup,
    /// The store is from a backup whose Lease was fresh, and no agent has written or checked it since.
    needs_count_to_show_restore: bool,
    confirmed_writes: u64,
    /// The count of writes in the state directory.
    counted: u64,
    process: Option<Process>,
    promises: Promises,
    counts: Counts,
}

impl World {
    pub fn new(seed: u64, flaw: Option<Flaw>) -> Self {
        let mut database = Database::default();
        database.add_generation(0);
        Self {
            random: Rng::with_seed(seed),
            flaw,
            last_generation_id: 0,
            database_backup: database.clone(),
            database,
            session: None,
            etcd: Etcd::default(),
            cluster_backup: ClusterBackup::default(),
            needs_count_to_show_restore: false,
            confirmed_writes: 0,
            counted: 0,
            process: None,
            promises: Promises::default(),
            counts: Counts::default(),
        }
    }

    /// Takes a step if it is possible now, and checks that the cluster acts only if it may.
    pub fn take(&mut self, step: Step) {
        trace(format_args!("{step:?}"));
        match step {
            Step::Connect => self.connect(),
            Step::RenewLease => self.renew_lease(),
            Step::SendOrder => self.with_session(Session::send_order),
            Step::Deliver => self.with_session(Session::deliver),
            Step::Hear => self.hear(),
            Step::TakeUpOrder => self.with_process(Process::take_up_order),
            Step::TakeUpCommit => self.with_process(Process::take_up_commit),
            Step::Repair => self.with_process(Process::take_up_repair),
            Step::Write => self.write(),
            Step::Edit => {
                self.last_generation_id += 1;
                self.database.add_generation(self.last_generation_id);
            }
            Step::Halt if !self.database.is_halted => self.database.halt(self.promises.note_halt()),
            Step::Resume if self.database.is_halted => {
                self.database.resume();
                self.promises.note_resume(&self.database);
                self.counts.resumes += 1;
            }
            Step::Halt | Step::Resume => {}
            Step::Adopt => {
                self.counts.adoptions += u64::from(self.database.needs_adoption());
                self.database.adopt();
                self.promises.knows_of_adoption = false;
            }
            Step::DropLink => self.end_session(),
            Step::FailWrite => self.fail_write(),
            Step::Crash => self.crash(),
            Step::ReplacePod => self.replace_pod(),
            Step::BackUpCluster => {
                let etcd = self.etcd.clone();
                let confirmed_writes = self.confirmed_writes;
                self.cluster_backup = ClusterBackup { etcd, confirmed_writes, is_of_this_pod: true };
            }
            Step::RestoreCluster => self.restore_cluster(),
            Step::BackUpDatabase => self.database_backup = self.database.clone(),
            Step::RestoreDatabase => self.restore_database(),
        }
        if let Some(generation_id) = self.running_generation() {
            self.promises.assert_may_act_on(generation_id);
        }
    }

    fn running_generation(&self) -> Option<usize> {
        self.process.as_ref()?.acts_on().map(|generation| id_of(&generation.id))
    }

    fn with_session(&mut self, step: impl FnOnce(&mut Session, &Database)) {
        if let Some(session) = &mut self.session {
            step(session, &self.database);
        }
    }

    fn with_process(&mut self, step: impl FnOnce(&mut Process)) {
        if let Some(process) = &mut self.process {
            step(process);
        }
    }

    fn connect(&mut self) {
        if let Some(process) = &self.process {
            self.session.get_or_insert_with(|| Session::open(&mut self.database, &process.accepted));
            // A restored cluster may be back at a generation that the database knows.
            self.promises.knows_of_adoption &= self.database.needs_adoption();
            return;
        }
        let mark = self.write_lease(self.etcd.lease_mark.clone());
        let mut process = Process::start(self.etcd.store.as_ref(), self.counted, mark, self.flaw);
        trace(format_args!("  it starts with {:?}", process.accepted));
        process.take_up_repair();
        self.process = Some(process);
        self.promises.is_process_restored = self.etcd.has_lost_write;
        self.counts.restored_starts += u64::from(self.etcd.has_lost_write);
    }

    /// Takes or renews the Lease, with a new mark if it was unattended. Returns the leader's mark.
    fn write_lease(&mut self, mut mark: Option<String>) -> Option<String> {
        if std::mem::take(&mut self.etcd.is_unattended) {
            self.counts.lease_marks += 1;
            mark = Some(self.counts.lease_marks.to_string());
        }
        if mark.is_some() && self.flaw != Some(Flaw::LeavesNoMarkOnTheLease) {
            self.etcd.lease_mark.clone_from(&mark);
        }
        mark
    }

    fn renew_lease(&mut self) {
        let Some(last_mark) = self.process.as_ref().map(|process| process.lease_mark.clone()) else { return };
        let mark = self.write_lease(last_mark.clone());
        if mark != last_mark {
            self.with_process(|process| process.lease_mark = mark);
            self.with_process(Process::take_up_repair);
        }
    }

    fn hear(&mut self) {
        let Some(message) = self.session.as_mut().and_then(|session| session.in_transit.pop_front()) else { return };
        trace(format_args!("  {message:?}"));
        if let Message::Order(order) = &message
            && let Some(halt) = &order.halt
        {
            self.promises.note_heard(id_of(halt));
        }
        self.with_process(|process| process.hear(message));
    }

    fn write(&mut self) {
        let is_answered = self.land_write();
        let Some(process) = &mut self.process else { return };
        let finished = if is_answered {
            self.confirmed_writes += 1;
            process.hear_that_write_succeeded()
        } else {
            process.begin_write(self.etcd.store.as_ref(), self.counted)
        };
        let Some(change) = finished else { return };
        trace(format_args!("  it has stored {change:?}"));
        self.counted = self.counted.max(process.accepted.writes);
        match change {
            Change::Order(order) => {
                if let Some(halt) = &order.halt {
                    self.promises.note_confirmed(id_of(halt));
                }
                self.promises.knows_of_adoption |= self.database.needs_adoption();
            }
            Change::Commit(_) => {
                self.database.note_accepted();
                self.promises.is_process_restored = false;
            }
            Change::Repair => self.needs_count_to_show_restore = false,
            Change::Doubt(..) => {}
        }
    }

    /// Lets the write that has been sent take effect. Returns whether there was one.
    fn land_write(&mut self) -> bool {
        let Some(process) = &self.process else { return false };
        let Some(written) = &process.unanswered else { return false };
        trace(format_args!("  the store gets {written:?}"));
        let is_commit = matches!(process.current_change(), Some(Change::Commit(_)));
        self.etcd.store = Some(written.clone());
        self.etcd.has_lost_write = self.promises.is_process_restored && !is_commit;
        self.needs_count_to_show_restore = false;
        true
    }

    /// A write that is under way may take effect or not, and the agent never learns which.
    fn end_session(&mut self) {
        if self.random.bool() && self.land_write() {
            self.counts.unanswered_writes += 1;
        }
        self.with_process(Process::end_session);
        self.session = None;
    }

    fn fail_write(&mut self) {
        if self.process.as_ref().is_some_and(|process| process.unanswered.is_some()) {
            self.with_process(Process::hear_that_write_failed);
            self.end_session();
        }
    }

    fn crash(&mut self) {
        self.end_session();
        self.process = None;
        self.promises.note_exit();
    }

    fn replace_pod(&mut self) {
        self.crash();
        self.counted = 0;
        self.etcd.is_unattended |= self.needs_count_to_show_restore;
        self.cluster_backup.is_of_this_pod = false;
    }

    /// The agent's process may live through the restore.
    fn restore_cluster(&mut self) {
        if self.random.bool() {
            self.crash();
        } else {
            self.end_session();
        }
        let backup = &self.cluster_backup;
        self.etcd = backup.etcd.clone();
        self.etcd.has_lost_write |= backup.confirmed_writes < self.confirmed_writes;
        self.etcd.is_unattended |= !backup.is_of_this_pod || self.random.u8(..4) == 0;
        self.needs_count_to_show_restore = !self.etcd.is_unattended;
        self.promises.note_restored_cluster(&self.database);
        self.with_process(Process::take_up_repair);
    }

    fn restore_database(&mut self) {
        self.end_session();
        self.database = self.database_backup.clone();
        let in_store = self.etcd.store.as_ref().and_then(|stored| stored.halt.as_deref());
        let is_in_memory = self.process.as_ref().is_none_or(|process| process.accepted.halt.as_deref() == in_store);
        self.promises.note_restored_database(&self.database, in_store.filter(|_| is_in_memory).map(id_of));
    }

    /// Lets every task run, with no fault, for longer than any backlog of messages takes.
    pub fn settle(&mut self) {
        let backlog = self.session.as_ref().map_or(0, |session| session.in_transit.len());
        let unstored = self.process.as_ref().map_or(0, Process::backlog);
        for _ in 0..backlog + unstored + 8 {
            for step in Step::PROGRESS {
                self.take(step);
            }
        }
    }

    pub fn assert_running(&self) {
        assert_eq!(self.running_generation(), Some(self.database.generation_id()), "the cluster has not gone on");
    }

    pub fn add_to(&self, tally: &mut Tally) {
        tally.add("resumes", self.counts.resumes);
        tally.add("starts from a restored store", self.counts.restored_starts);
        tally.add("marks on an unattended Lease", self.counts.lease_marks);
        tally.add("adoptions", self.counts.adoptions);
        tally.add("writes that took effect with no answer", self.counts.unanswered_writes);
    }
}
