//! Keeps a projection of every object of one kind.

use std::{collections::HashSet, sync::Arc};

use parking_lot::{Mutex, MutexGuard};
use shipshape_core::{
    object::{Object, ObjectKey, Resource},
    reach::Scope,
};
use tokio::sync::watch;

use super::{Cursor, Objects, Observer, Subscription, WatchFailed, WatchFailure, Watches};

pub struct Cache<T> {
    inner: Arc<Inner<T>>,
    _subscription: Subscription,
}

pub struct Contents<T> {
    pub objects: Objects<T>,
    /// A whole list has been seen, and the watch has not failed since. An action also needs [`super::Inputs`].
    pub current: bool,
    /// Why the watch is failing, if it is.
    pub error: Option<String>,
    /// The objects that the list in progress has yet to show.
    unseen: HashSet<ObjectKey>,
    tap: Option<Tap<T>>,
    index: Option<Arc<dyn Index<T>>>,
}

/// Something that is derived from all of a cache's objects. A change is a removal and then an addition.
///
/// The cache is locked meanwhile, so an index agrees with the objects for whoever holds that lock.
pub trait Index<T>: Send + Sync {
    fn add(&self, key: &ObjectKey, object: &T);
    fn remove(&self, key: &ObjectKey, object: &T);
}

type Tap<T> = Box<dyn Fn(&ObjectKey, Option<&T>, &T) + Send + Sync>;

/// Why a controller can decide nothing at the moment.
#[derive(Debug)]
pub enum NotReady<Error = WatchFailed> {
    /// Something that passes by itself is under way, such as the first list of a watch. This is not reported.
    TooSoon,
    Failed(Error),
}

impl<Error> From<Error> for NotReady<Error> {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}

impl<T> Contents<T> {
    /// `plural` names the kind in the error.
    pub fn check_current<Error: From<WatchFailed>>(&self, plural: impl ToString) -> Result<(), NotReady<Error>> {
        match &self.error {
            _ if self.current => Ok(()),
            Some(cause) => Err(NotReady::Failed(WatchFailed::new(plural, cause).into())),
            None => Err(NotReady::TooSoon),
        }
    }
}

struct Inner<T> {
    project: fn(&Object) -> T,
    contents: Mutex<Contents<T>>,
    changed: watch::Sender<()>,
}

impl<T: PartialEq + Send + 'static> Cache<T> {
    /// `changed` is signalled when a projection changes, when a list ends, and when the watch fails.
    pub fn new(watches: &Watches, resource: &Resource, project: fn(&Object) -> T, changed: watch::Sender<()>) -> Self {
        let contents = Contents {
            objects: Objects::default(),
            current: false,
            error: None,
            unseen: HashSet::new(),
            tap: None,
            index: None,
        };
        let inner = Arc::new(Inner { project, contents: Mutex::new(contents), changed });
        Self { _subscription: watches.subscribe(resource, &inner), inner }
    }

    pub fn read(&self) -> MutexGuard<'_, Contents<T>> {
        self.inner.contents.lock()
    }

    /// Visits every object, and lets other tasks run and change the cache every few milliseconds.
    pub async fn visit(&self, visit: impl FnMut(&ObjectKey, &T)) {
        self.visit_within(&Scope::Everywhere, visit).await;
    }

    pub async fn visit_within(&self, scope: &Scope, mut visit: impl FnMut(&ObjectKey, &T)) {
        let mut cursor = Cursor::over(scope);
        while !cursor.advance(&self.read(), &mut visit) {
            tokio::task::yield_now().await;
        }
    }

    /// A cache has one index.
    pub fn set_index(&self, index: Arc<dyn Index<T>>) {
        let mut contents = self.read();
        for (key, object) in &contents.objects {
            index.add(key, object);
        }
        contents.index = Some(index);
    }

    pub fn changes(&self) -> watch::Receiver<()> {
        self.inner.changed.subscribe()
    }

    /// Shows `tap` each object as it is now, and then every state that the watch delivers, down to the one in which the
    /// object is deleted. Its second argument is the state that it was shown last under that key.
    ///
    /// A cache has one tap. It runs while the cache is locked, so it must neither block nor read the cache.
    pub fn set_tap(&self, tap: impl Fn(&ObjectKey, Option<&T>, &T) + Send + Sync + 'static) {
        let mut contents = self.read();
        for (key, object) in &contents.objects {
            tap(key, None, object);
        }
        contents.tap = Some(Box::new(tap));
    }
}

impl<T> Contents<T> {
    pub fn in_namespace<'a>(&'a self, namespace: &'a str) -> impl Iterator<Item = (&'a ObjectKey, &'a T)> {
        let first = ObjectKey { namespace: namespace.into(), name: "".into() };
        self.objects.range(first..).take_while(move |(key, _)| *key.namespace == *namespace)
    }
}

impl<T> Inner<T> {
    /// `change` returns whether it changed anything.
    fn update(&self, change: impl FnOnce(&mut Contents<T>) -> bool) {
        if change(&mut self.contents.lock()) {
            self.changed.send_replace(());
        }
    }
}

impl<T: PartialEq + Send> Observer for Inner<T> {
    fn begin_list(&self) {
        let mut contents = self.contents.lock();
        contents.unseen = contents.objects.keys().cloned().collect();
    }

    fn upsert(&self, object: &Object) {
        let key = object.key();
        let projection = (self.project)(object);
        self.update(|contents| {
            contents.unseen.remove(&key);
            let earlier = contents.objects.get(&key);
            if let Some(tap) = &contents.tap {
                tap(&key, earlier, &projection);
            }
            let differs = earlier != Some(&projection);
            if let Some(index) = contents.index.as_ref().filter(|_| differs) {
                if let Some(earlier) = earlier {
                    index.remove(&key, earlier);
                }
                index.add(&key, &projection);
            }
            contents.objects.insert(key, projection);
            differs
        });
    }

    fn remove(&self, object: &Object) {
        let key = object.key();
        self.update(|contents| {
            let earlier = contents.objects.remove(&key);
            if let Some(tap) = &contents.tap {
                tap(&key, earlier.as_ref(), &(self.project)(object));
            }
            if let Some((index, earlier)) = contents.index.as_ref().zip(earlier.as_ref()) {
                index.remove(&key, earlier);
            }
            earlier.is_some()
        });
    }

    fn end_list(&self) {
        self.update(|contents| {
            for key in std::mem::take(&mut contents.unseen) {
                if let Some(gone) = contents.objects.remove(&key)
                    && let Some(index) = &contents.index
                {
                    index.remove(&key, &gone);
                }
            }
            contents.current = true;
            contents.error = None;
            true
        });
    }

    fn failed(&self, WatchFailure { message: error, .. }: &WatchFailure) {
        self.update(|contents| {
            contents.current = false;
            contents.error = Some(error.to_owned());
            true
        });
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::cluster::{TimeSlice, testing::ScriptedServer};

    #[tokio::test]
    async fn a_tap_sees_every_state_of_an_object_down_to_its_last() {
        let (_server, api) = ScriptedServer::start();
        let cache = Cache::new(&Watches::new(api), &Resource::pods(), Object::generation, watch::Sender::new(()));
        let state = |generation: i64| Object(json!({"metadata": {"name": "web", "generation": generation}}));
        cache.inner.upsert(&state(1));

        let seen = Arc::new(Mutex::new(vec![]));
        let log = seen.clone();
        cache.set_tap(move |_, earlier, now| log.lock().push((earlier.copied(), *now)));
        cache.inner.upsert(&state(2));
        cache.inner.remove(&state(3));

        assert_eq!(*seen.lock(), [(None, 1), (Some(1), 2), (Some(2), 3)]);
    }

    fn named(namespace: &str, name: &str, generation: i64) -> Object {
        Object(json!({"metadata": {"namespace": namespace, "name": name, "generation": generation}}))
    }

    #[derive(Default)]
    struct Total(Mutex<i64>);

    impl Index<i64> for Total {
        fn add(&self, _: &ObjectKey, generation: &i64) {
            *self.0.lock() += generation;
        }

        fn remove(&self, _: &ObjectKey, generation: &i64) {
            *self.0.lock() -= generation;
        }
    }

    #[tokio::test]
    async fn an_index_follows_changes_removals_and_what_a_new_list_lacks() {
        let (_server, api) = ScriptedServer::start();
        let cache = Cache::new(&Watches::new(api), &Resource::pods(), Object::generation, watch::Sender::new(()));
        cache.inner.upsert(&named("", "changed", 1));
        let total = Arc::<Total>::default();
        cache.set_index(total.clone());
        cache.inner.upsert(&named("", "changed", 2));
        cache.inner.upsert(&named("", "removed", 10));
        cache.inner.upsert(&named("", "unlisted", 100));
        cache.inner.remove(&named("", "removed", 11));
        assert_eq!(*total.0.lock(), 102);

        cache.inner.begin_list();
        cache.inner.upsert(&named("", "changed", 2));
        cache.inner.end_list();
        assert_eq!(*total.0.lock(), 2);
    }

    #[tokio::test]
    async fn a_slow_visit_lets_the_cache_change_and_meets_each_lasting_object_once() {
        let (_server, api) = ScriptedServer::start();
        let cache = Cache::new(&Watches::new(api), &Resource::pods(), Object::generation, watch::Sender::new(()));
        for (namespace, name) in [("a", "before"), ("b", "1"), ("b", "2"), ("b", "3"), ("c", "after")] {
            cache.inner.upsert(&named(namespace, name, 1));
        }
        let mut visited = vec![];
        let visit_slowly = |key: &ObjectKey, _: &i64| {
            visited.push(key.to_string());
            let slice = TimeSlice::begin();
            while !slice.is_over() {}
        };
        let remove_two = async {
            cache.inner.remove(&named("b", "1", 1));
            cache.inner.remove(&named("b", "2", 1));
        };
        let scope = Scope::Namespace("b".into());
        futures::join!(cache.visit_within(&scope, visit_slowly), remove_two);
        assert_eq!(visited, ["b/1", "b/3"]);
    }
}
