//! A cache's objects, in the order of their keys.

use std::{
    collections::{BTreeMap, btree_map},
    iter::Map,
    ops::RangeBounds,
};

use shipshape_core::object::ObjectKey;

/// Each object is boxed. A list comes in order, which leaves nearly half of each node of a B-tree unused, and a pod takes
/// 400 bytes of one.
#[derive(Clone)]
pub struct Objects<T>(BTreeMap<ObjectKey, Box<T>>);

type Unbox<'a, T> = fn((&'a ObjectKey, &'a Box<T>)) -> (&'a ObjectKey, &'a T);
type Iter<'a, T> = Map<btree_map::Range<'a, ObjectKey, Box<T>>, Unbox<'a, T>>;

impl<T> Default for Objects<T> {
    fn default() -> Self {
        Self(BTreeMap::new())
    }
}

impl<T> Objects<T> {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn contains_key(&self, key: &ObjectKey) -> bool {
        self.0.contains_key(key)
    }

    pub fn get(&self, key: &ObjectKey) -> Option<&T> {
        self.0.get(key).map(Box::as_ref)
    }

    pub fn get_key_value(&self, key: &ObjectKey) -> Option<(&ObjectKey, &T)> {
        self.0.get_key_value(key).map(|(key, object)| (key, &**object))
    }

    pub fn range(&self, keys: impl RangeBounds<ObjectKey>) -> Iter<'_, T> {
        let unbox: Unbox<T> = |(key, object)| (key, &**object);
        self.0.range(keys).map(unbox)
    }

    pub fn iter(&self) -> Iter<'_, T> {
        self.range(..)
    }

    pub fn keys(&self) -> impl Iterator<Item = &ObjectKey> {
        self.0.keys()
    }

    pub fn values(&self) -> impl Iterator<Item = &T> {
        self.0.values().map(Box::as_ref)
    }

    pub fn insert(&mut self, key: ObjectKey, object: T) {
        self.0.insert(key, Box::new(object));
    }

    pub fn remove(&mut self, key: &ObjectKey) -> Option<T> {
        self.0.remove(key).map(|object| *object)
    }
}

impl<'a, T> IntoIterator for &'a Objects<T> {
    type Item = (&'a ObjectKey, &'a T);
    type IntoIter = Iter<'a, T>;

    fn into_iter(self) -> Self::IntoIter {
        self.iter()
    }
}
