//! A pod's labels in one allocation. A `BTreeMap` takes over 500 bytes for its first entry, and there may be 100,000 pods.

use compact_str::CompactString;
use shipshape_crds::selector::Labels;

/// The pairs are in the order of their keys.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct LabelSet(Box<[(CompactString, CompactString)]>);

impl<'a> FromIterator<(&'a str, &'a str)> for LabelSet {
    fn from_iter<T: IntoIterator<Item = (&'a str, &'a str)>>(labels: T) -> Self {
        let mut labels: Vec<_> = labels.into_iter().collect();
        labels.sort_unstable();
        Self(labels.iter().map(|&(key, value)| (key.into(), value.into())).collect())
    }
}

impl LabelSet {
    pub fn get(&self, key: &str) -> Option<&str> {
        self.iter().find(|(own, _)| *own == key).map(|(_, value)| value)
    }

    pub fn contains_key(&self, key: &str) -> bool {
        self.get(key).is_some()
    }

    pub fn iter(&self) -> impl Iterator<Item = (&str, &str)> {
        self.0.iter().map(|(key, value)| (key.as_str(), value.as_str()))
    }

    pub fn to_map(&self) -> Labels {
        self.iter().map(|(key, value)| (key.into(), value.into())).collect()
    }
}
