//! One value for each of a pod's containers.

use std::collections::BTreeMap;

use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// It is stored as a map by container. In memory it is a sorted list, which takes a tenth of the room.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct ByContainer<T>(Box<[(String, T)]>);

impl<T> ByContainer<T> {
    pub fn get(&self, container: &str) -> Option<&T> {
        self.iter().find(|(name, _)| *name == container).map(|(_, value)| value)
    }

    pub fn iter(&self) -> impl Iterator<Item = (&String, &T)> {
        self.0.iter().map(|(name, value)| (name, value))
    }
}

impl<T> From<BTreeMap<String, T>> for ByContainer<T> {
    fn from(by_container: BTreeMap<String, T>) -> Self {
        Self(by_container.into_iter().collect())
    }
}

impl<T> From<ByContainer<T>> for BTreeMap<String, T> {
    fn from(by_container: ByContainer<T>) -> Self {
        by_container.0.into_iter().collect()
    }
}

impl<T> FromIterator<(String, T)> for ByContainer<T> {
    fn from_iter<Containers: IntoIterator<Item = (String, T)>>(containers: Containers) -> Self {
        let mut containers: Box<[_]> = containers.into_iter().collect();
        containers.sort_by(|(a, _), (b, _)| a.cmp(b));
        Self(containers)
    }
}

impl<T: Serialize> Serialize for ByContainer<T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.iter())
    }
}

impl<'de, T: Deserialize<'de>> Deserialize<'de> for ByContainer<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        BTreeMap::<String, T>::deserialize(deserializer).map(Self::from)
    }
}
