//! The objects of a cluster. An object's UID is its place in the order of creation.

use fastrand::Rng;

use super::specs::Spec;
use crate::holds::Fingerprint;

pub type Uid = usize;

/// A set of objects, with one bit for each.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Uids(u128);

impl Uids {
    const CAPACITY: usize = u128::BITS as usize;

    pub fn contains(self, uid: Uid) -> bool {
        self.0 & (1 << uid) != 0
    }

    pub fn insert(&mut self, uid: Uid) {
        self.0 |= 1 << uid;
    }

    pub fn remove(&mut self, uid: Uid) {
        self.0 &= !(1 << uid);
    }

    pub fn without(self, other: Self) -> Self {
        Self(self.0 & !other.0)
    }

    pub fn count(self) -> u32 {
        self.0.count_ones()
    }

    pub fn iter(mut self) -> impl Iterator<Item = Uid> {
        std::iter::from_fn(move || {
            let first = (self.0 != 0).then(|| self.0.trailing_zeros() as Uid)?;
            self.remove(first);
            Some(first)
        })
    }
}

impl FromIterator<Uid> for Uids {
    fn from_iter<Iter: IntoIterator<Item = Uid>>(uids: Iter) -> Self {
        Self(uids.into_iter().fold(0, |bits, uid| bits | (1 << uid)))
    }
}

#[derive(Clone, Copy)]
pub struct Object {
    pub name: Fingerprint,
    /// Like every time in this simulation, this is in Unix seconds.
    pub created: i64,
    /// The value of the label by which policies select objects.
    pub team: u8,
    /// Deleting the object deletes this one too.
    pub dependent: Option<Uid>,
}

#[derive(Clone, Default)]
pub struct Objects {
    all: Vec<Object>,
    pub existing: Uids,
}

impl Objects {
    pub fn get(&self, uid: Uid) -> Object {
        self.all[uid]
    }

    /// Creates an object, which may take the name of one that has gone, and may own an older one.
    pub fn create(&mut self, random: &mut Rng, now: i64) {
        let uid = self.all.len();
        if uid == Uids::CAPACITY {
            return;
        }
        let other = (uid > 0).then(|| random.usize(..uid));
        let is_free = |name: &Fingerprint| self.existing.iter().all(|uid| self.all[uid].name != *name);
        let name = other.map(|other| self.all[other].name).filter(is_free).unwrap_or(uid as Fingerprint);
        let dependent = other.filter(|other| self.all[*other].dependent.is_none() && random.u8(..3) == 0);
        self.all.push(Object { name, created: now, team: random.u8(..2), dependent });
        self.existing.insert(uid);
    }

    pub fn dependent_of(&self, uid: Uid) -> Option<Uid> {
        self.all[uid].dependent.filter(|dependent| self.existing.contains(*dependent))
    }

    pub fn deadline(&self, uid: Uid, spec: Spec) -> i64 {
        self.all[uid].created + spec.ttl
    }

    pub fn due(&self, spec: Spec, now: i64) -> Uids {
        let overdue = self.existing.iter().take_while(|uid| self.deadline(*uid, spec) <= now);
        overdue.filter(|uid| spec.team.is_none_or(|team| team == self.all[*uid].team)).collect()
    }
}
