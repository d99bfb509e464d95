//! An immutable list that shares its allocation with every equal list. Most bindings of a fleet
//! name the same clusters, so their lists cost no memory for each cluster.

use std::borrow::Cow;
use std::collections::HashSet;
use std::fmt;
use std::hash::Hash;
use std::ops::Deref;
use std::sync::{Arc, LazyLock, Mutex, PoisonError};

use foldhash::fast::RandomState;
use schemars::{JsonSchema, Schema, SchemaGenerator};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::{PolicyRef, TargetCluster};

const MIN_SWEEP_THRESHOLD: usize = 64;

/// An interned list. Cloning and comparing take constant time.
pub struct SharedList<T>(Option<Arc<[T]>>);

/// The lists of one item type.
pub struct ListInterner<T> {
    lists: HashSet<Arc<[T]>, RandomState>,
    /// The size at which lists with no other reference are dropped.
    sweep_threshold: usize,
}

impl<T> Default for ListInterner<T> {
    fn default() -> Self {
        Self {
            lists: HashSet::default(),
            sweep_threshold: MIN_SWEEP_THRESHOLD,
        }
    }
}

impl<T: SharedListItem> ListInterner<T> {
    fn intern_list(&mut self, items: Cow<'_, [T]>) -> Arc<[T]> {
        if let Some(list) = self.lists.get(&*items) {
            return list.clone();
        }
        if self.lists.len() >= self.sweep_threshold {
            self.lists.retain(|list| Arc::strong_count(list) > 1);
            self.sweep_threshold = self.lists.len() + self.lists.len() / 4 + MIN_SWEEP_THRESHOLD;
        }
        let list: Arc<[T]> = items.into_owned().into();
        self.lists.insert(list.clone());
        list
    }
}

/// A type whose lists are interned.
pub trait SharedListItem: Clone + Eq + Hash + 'static {
    /// The process-wide interner of this type.
    fn get_interner() -> &'static Mutex<ListInterner<Self>>;
}

macro_rules! impl_shared_list_item {
    ($($name:ty),+) => {$(
        impl SharedListItem for $name {
            fn get_interner() -> &'static Mutex<ListInterner<Self>> {
                static INTERNER: LazyLock<Mutex<ListInterner<$name>>> =
                    LazyLock::new(Mutex::default);
                &INTERNER
            }
        }
    )+};
}

impl_shared_list_item!(String, TargetCluster, PolicyRef);

impl<T: SharedListItem> SharedList<T> {
    fn from_items(items: Cow<'_, [T]>) -> Self {
        Self((!items.is_empty()).then(|| {
            let interner = T::get_interner().lock();
            interner
                .unwrap_or_else(PoisonError::into_inner)
                .intern_list(items)
        }))
    }
}

impl<T: SharedListItem> From<Vec<T>> for SharedList<T> {
    fn from(items: Vec<T>) -> Self {
        Self::from_items(items.into())
    }
}

impl<T: SharedListItem> From<&[T]> for SharedList<T> {
    fn from(items: &[T]) -> Self {
        Self::from_items(items.into())
    }
}

impl<T: SharedListItem, const N: usize> From<[T; N]> for SharedList<T> {
    fn from(items: [T; N]) -> Self {
        Vec::from(items).into()
    }
}

impl<T: SharedListItem> FromIterator<T> for SharedList<T> {
    fn from_iter<I: IntoIterator<Item = T>>(items: I) -> Self {
        Vec::from_iter(items).into()
    }
}

impl<T> Deref for SharedList<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        self.0.as_deref().unwrap_or_default()
    }
}

impl<'a, T> IntoIterator for &'a SharedList<T> {
    type Item = &'a T;
    type IntoIter = std::slice::Iter<'a, T>;

    fn into_iter(self) -> Self::IntoIter {
        self.iter()
    }
}

impl<T> Default for SharedList<T> {
    fn default() -> Self {
        Self(None)
    }
}

impl<T> Clone for SharedList<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

/// Equal lists have the same address, because the interner drops only unreferenced lists.
impl<T> PartialEq for SharedList<T> {
    fn eq(&self, other: &Self) -> bool {
        match (&self.0, &other.0) {
            (Some(list), Some(other_list)) => Arc::ptr_eq(list, other_list),
            (list, other_list) => list.is_none() && other_list.is_none(),
        }
    }
}

impl<T: fmt::Debug> fmt::Debug for SharedList<T> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        (**self).fmt(formatter)
    }
}

impl<T: Serialize> Serialize for SharedList<T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        (**self).serialize(serializer)
    }
}

impl<'de, T: SharedListItem + Deserialize<'de>> Deserialize<'de> for SharedList<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Vec::deserialize(deserializer).map(Self::from)
    }
}

impl<T: JsonSchema> JsonSchema for SharedList<T> {
    fn inline_schema() -> bool {
        true
    }

    fn schema_name() -> Cow<'static, str> {
        Vec::<T>::schema_name()
    }

    fn json_schema(generator: &mut SchemaGenerator) -> Schema {
        Vec::<T>::json_schema(generator)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn equal_lists_share_one_allocation_across_sweeps() {
        let decode = || serde_json::from_str::<SharedList<String>>(r#"["eu","us"]"#).unwrap();
        let list = decode();
        for index in 0..10 * MIN_SWEEP_THRESHOLD {
            assert_ne!(SharedList::from([index.to_string()]), list);
        }
        assert_eq!(decode(), list);
        assert_eq!(decode().as_ptr(), list.as_ptr());
        assert_eq!(SharedList::<String>::from([]), SharedList::default());
    }

    #[test]
    fn interner_drops_unreferenced_lists() {
        let mut interner = ListInterner::default();
        for index in 0..10_000 {
            interner.intern_list(vec![index.to_string()].into());
        }
        assert!(interner.lists.len() <= MIN_SWEEP_THRESHOLD);
    }
}
