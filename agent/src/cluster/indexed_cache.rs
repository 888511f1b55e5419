//! A cache whose objects can be found by a term, such as an autoscaler by its target. Without it, each pod of a
//! namespace would be compared with each of the namespace's autoscalers.

use std::{
    collections::{BTreeSet, HashMap},
    sync::Arc,
};

use compact_str::CompactString;
use parking_lot::{Mutex, MutexGuard};
use shipshape_core::object::{Object, ObjectKey, Resource};
use tokio::sync::watch;

use super::{Cache, Contents, Index, Watches};

pub struct IndexedCache<T> {
    cache: Cache<T>,
    terms: Arc<Terms<T>>,
}

struct Terms<T> {
    term_of: fn(&T) -> CompactString,
    /// The name in each key is a term.
    names: Mutex<HashMap<ObjectKey, BTreeSet<CompactString>>>,
}

impl<T> Terms<T> {
    fn key(&self, key: &ObjectKey, object: &T) -> ObjectKey {
        ObjectKey { namespace: key.namespace.clone(), name: (self.term_of)(object) }
    }
}

impl<T> Index<T> for Terms<T> {
    fn add(&self, key: &ObjectKey, object: &T) {
        self.names.lock().entry(self.key(key, object)).or_default().insert(key.name.clone());
    }

    fn remove(&self, key: &ObjectKey, object: &T) {
        let term = self.key(key, object);
        let mut by_term = self.names.lock();
        let Some(names) = by_term.get_mut(&term) else { return };
        names.remove(&key.name);
        if names.is_empty() {
            by_term.remove(&term);
        }
    }
}

impl<T: PartialEq + Send + 'static> IndexedCache<T> {
    /// An object for which `term_of` gives the empty term is among the results of every search in its namespace.
    pub fn new(
        watches: &Watches,
        resource: &Resource,
        project: fn(&Object) -> T,
        term_of: fn(&T) -> CompactString,
        changed: watch::Sender<()>,
    ) -> Self {
        let cache = Cache::new(watches, resource, project, changed);
        let terms = Arc::new(Terms { term_of, names: Mutex::default() });
        cache.set_index(terms.clone());
        Self { cache, terms }
    }

    pub fn read(&self) -> MutexGuard<'_, Contents<T>> {
        self.cache.read()
    }

    /// Shows `read` the namespace's objects that have one of the terms, in the order of their names.
    pub fn search<Found>(
        &self,
        namespace: &str,
        terms: impl Iterator<Item = CompactString>,
        read: impl FnOnce(Vec<&T>) -> Found,
    ) -> Found {
        let contents = self.read();
        let key = |name| ObjectKey { namespace: namespace.into(), name };
        let mut names = BTreeSet::new();
        if !contents.objects.is_empty() {
            let by_term = self.terms.names.lock();
            for term in terms.chain([CompactString::default()]) {
                names.extend(by_term.get(&key(term)).into_iter().flatten().cloned());
            }
        }
        read(names.into_iter().filter_map(|name| contents.objects.get(&key(name))).collect())
    }
}
