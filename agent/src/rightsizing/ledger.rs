//! Remembers which descriptions the hub has, so that only changes are sent to it.

use std::{
    collections::HashMap,
    hash::{BuildHasher, RandomState},
};

use shipshape_core::object::ObjectKey;
use shipshape_proto::v1::Described;

/// A request takes no further description once it has more than this many bytes of them.
const BYTES_IN_A_REQUEST: usize = 1 << 20;

#[derive(Default)]
pub struct Ledger {
    /// The hash of the description that this stream has sent of each object. An object that has yet to get its turn has
    /// an entry too. The hub may know it from an earlier stream, and so must be told if it goes.
    hashes: HashMap<ObjectKey, Option<u64>>,
    hasher: RandomState,
}

/// The objects that are new, have changed or have gone, for one request. One that has gone has no JSON.
#[derive(Default)]
pub struct Updates {
    pub list: Vec<Described>,
    bytes: usize,
}

impl Updates {
    pub fn is_full(&self) -> bool {
        self.bytes > BYTES_IN_A_REQUEST
    }
}

pub fn name_only(key: &ObjectKey) -> Described {
    Described { namespace: key.namespace.to_string(), name: key.name.to_string(), json: String::new() }
}

impl Ledger {
    /// Takes note of the objects that there are, and adds those that have gone to `updates`.
    pub fn keep_only<'a>(&mut self, present: impl Iterator<Item = &'a ObjectKey>, updates: &mut Updates) {
        let mut gone = std::mem::take(&mut self.hashes);
        self.hashes = present.map(|key| (key.clone(), gone.remove(key).flatten())).collect();
        updates.list.extend(gone.keys().map(name_only));
    }

    /// Adds the description to `updates`, unless the hub has it.
    pub fn see(&mut self, key: &ObjectKey, json: String, updates: &mut Updates) {
        let hash = Some(self.hasher.hash_one(&json));
        if self.hashes.insert(key.clone(), hash) != Some(hash) {
            updates.bytes += json.len();
            updates.list.push(Described { json, ..name_only(key) });
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns each update's name with the length of its JSON, which is capped at 9.
    fn updates(ledger: &mut Ledger, objects: &[(&str, &str)]) -> Vec<String> {
        let keys: Vec<_> =
            objects.iter().map(|&(name, _)| ObjectKey { namespace: "".into(), name: name.into() }).collect();
        let mut updates = Updates::default();
        ledger.keep_only(keys.iter(), &mut updates);
        for (key, &(_, json)) in keys.iter().zip(objects) {
            if !updates.is_full() {
                ledger.see(key, json.into(), &mut updates);
            }
        }
        updates.list.iter().map(|update| format!("{}:{}", update.name, update.json.len().min(9))).collect()
    }

    #[test]
    fn only_changes_are_sent_and_what_does_not_fit_goes_next() {
        let mut ledger = Ledger::default();
        let large = "x".repeat(BYTES_IN_A_REQUEST + 1);
        assert_eq!(updates(&mut ledger, &[("a", &large), ("b", "1"), ("c", "1")]), ["a:9"]);
        assert_eq!(updates(&mut ledger, &[("a", &large), ("b", "1")]), ["c:0", "b:1"]);
        assert_eq!(updates(&mut ledger, &[("a", &large), ("b", "1")]), [""; 0]);
        assert_eq!(updates(&mut ledger, &[("b", "22")]), ["a:0", "b:2"]);
    }
}
