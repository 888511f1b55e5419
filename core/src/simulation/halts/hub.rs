//! A model of what the hub's database holds for one cluster, and of the hub's end of a session.

use std::collections::{BTreeMap, VecDeque};

use crate::sync::{Accepted, Feed, Generation, Order};

/// Halts and generations have ids that count up and are never used twice, so the checks can tell which came first.
pub fn id_of(text: &str) -> usize {
    text.parse().unwrap()
}

#[derive(Clone, Default)]
pub struct Database {
    /// The ids of the generations that this database has made. The place of each is its number, counted from 1.
    generations: Vec<usize>,
    pub is_halted: bool,
    /// The newest halt comes last.
    pub halts: Vec<usize>,
    halt_serial: u64,
    /// The generation that the agent holds, if this database never made it.
    foreign_generation: Option<usize>,
    is_adopted: bool,
}

impl Database {
    pub fn add_generation(&mut self, id: usize) {
        self.generations.push(id);
    }

    pub fn generation_id(&self) -> usize {
        *self.generations.last().unwrap()
    }

    pub fn halt(&mut self, id: usize) {
        self.is_halted = true;
        self.halts.push(id);
        self.halt_serial += 1;
    }

    pub fn current_halt(&self) -> Option<usize> {
        self.halts.last().copied().filter(|_| self.is_halted)
    }

    pub fn resume(&mut self) {
        self.is_halted = false;
        self.halt_serial += 1;
    }

    pub fn needs_adoption(&self) -> bool {
        self.foreign_generation.is_some() && !self.is_adopted
    }

    pub fn adopt(&mut self) {
        self.is_adopted = self.foreign_generation.is_some();
    }

    pub fn note_accepted(&mut self) {
        self.foreign_generation = None;
        self.is_adopted = false;
    }

    /// Notes whether the agent holds a generation or a halt from another database.
    fn note_hello(&mut self, accepted: &Accepted) {
        let held = accepted.generation.as_ref().map(|generation| id_of(&generation.id));
        let foreign = held.filter(|id| !self.generations.contains(id));
        self.is_adopted &= foreign == self.foreign_generation;
        self.foreign_generation = foreign;
        if let Some(unknown) = accepted.halt.as_deref().map(id_of).filter(|id| !self.halts.contains(id)) {
            self.halt(unknown);
        }
    }

    fn order(&self) -> Order {
        Order {
            serial: self.halt_serial,
            halt: self.current_halt().map(|id| id.to_string()),
            generation: self.generations.len() as u64,
            needs_adoption: self.needs_adoption(),
        }
    }
}

#[derive(Debug)]
pub enum Message {
    Order(Order),
    Commit(Generation),
}

/// Orders and deliveries go out on tasks of their own, so an order can overtake a delivery that was read before it.
pub struct Session {
    feed: Feed<()>,
    sent_serial: u64,
    /// The number of the last generation that was read.
    read_number: usize,
    unsent: Option<Generation>,
    pub in_transit: VecDeque<Message>,
}

impl Session {
    pub fn open(database: &mut Database, accepted: &Accepted) -> Self {
        database.note_hello(accepted);
        Self {
            feed: Feed::new(BTreeMap::new()),
            sent_serial: database.halt_serial,
            read_number: 0,
            unsent: None,
            in_transit: [Message::Order(database.order())].into(),
        }
    }

    pub fn send_order(&mut self, database: &Database) {
        if database.halt_serial > self.sent_serial {
            self.sent_serial = database.halt_serial;
            self.in_transit.push_back(Message::Order(database.order()));
        }
    }

    /// Sends the generation that has been read, or else reads the next.
    pub fn deliver(&mut self, database: &Database) {
        if let Some(generation) = self.unsent.take() {
            if self.feed.advance(&generation, BTreeMap::new()).unwrap().is_some() {
                self.in_transit.push_back(Message::Commit(generation));
            }
        } else if !database.needs_adoption() && self.read_number < database.generations.len() {
            self.read_number = database.generations.len();
            let id = database.generation_id().to_string();
            self.unsent = Some(Generation { number: self.read_number as u64, id });
        }
    }
}
