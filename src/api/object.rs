//! Untyped Kubernetes objects and their keys.
//!
//! Propagated objects are JSON values, because typed structs drop unknown fields.

use std::cmp::Ordering;
use std::fmt;
use std::hash::{BuildHasher, Hash, Hasher, RandomState};
use std::sync::{Arc, LazyLock};

use serde_json::{Map, Value};
use sha2::{Digest, Sha256};

/// Returns the API group of `api_version`, which is empty for the core group.
pub fn get_api_group(api_version: &str) -> &str {
    api_version.split_once('/').map_or("", |(group, _)| group)
}

/// An API group and kind, without a version.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct GroupKind {
    /// Empty for the core group.
    pub group: String,
    /// The object's `kind`.
    pub(crate) kind: String,
}

impl GroupKind {
    /// Takes the group from `api_version`.
    pub(crate) fn new(api_version: &str, kind: &str) -> Self {
        Self {
            group: get_api_group(api_version).to_owned(),
            kind: kind.to_owned(),
        }
    }

    /// Whether this is `kind` in `group`.
    pub(crate) fn is_group_kind(&self, group: &str, kind: &str) -> bool {
        self.kind == kind && self.group == group
    }
}

/// Identifies an object within a cluster. Cheap to clone; ordered by kind, namespace and name.
#[derive(Clone, Debug)]
pub struct ObjectKey(Arc<ObjectKeyFields>);

struct ObjectKeyFields {
    kind: GroupKind,
    namespace: Box<str>,
    name: Box<str>,
    /// The cached hash of the other fields, because a key is looked up many times for each member.
    hash: u64,
}

impl ObjectKeyFields {
    fn as_tuple(&self) -> (&GroupKind, &str, &str) {
        (&self.kind, &self.namespace, &self.name)
    }
}

impl PartialEq for ObjectKey {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
            || (self.0.hash == other.0.hash && self.0.as_tuple() == other.0.as_tuple())
    }
}

impl Eq for ObjectKey {}

impl Ord for ObjectKey {
    fn cmp(&self, other: &Self) -> Ordering {
        if Arc::ptr_eq(&self.0, &other.0) {
            return Ordering::Equal;
        }
        self.0.as_tuple().cmp(&other.0.as_tuple())
    }
}

impl PartialOrd for ObjectKey {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl Hash for ObjectKey {
    fn hash<H: Hasher>(&self, state: &mut H) {
        state.write_u64(self.0.hash);
    }
}

impl fmt::Debug for ObjectKeyFields {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.as_tuple().fmt(f)
    }
}

impl ObjectKey {
    /// `namespace` is empty for a cluster-scoped object.
    pub(crate) fn new(api_version: &str, kind: &str, namespace: &str, name: &str) -> Self {
        Self::from_group_kind(GroupKind::new(api_version, kind), namespace, name)
    }

    /// Like [`Self::new`], for a kind without a version.
    pub(crate) fn from_group_kind(kind: GroupKind, namespace: &str, name: &str) -> Self {
        static HASHER: LazyLock<RandomState> = LazyLock::new(RandomState::new);
        let hash = HASHER.hash_one((&kind, namespace, name));
        Self(Arc::new(ObjectKeyFields {
            kind,
            namespace: namespace.into(),
            name: name.into(),
            hash,
        }))
    }

    /// Whether another clone of this key exists.
    pub(crate) fn is_shared(&self) -> bool {
        Arc::strong_count(&self.0) > 1
    }

    /// The object's group and kind.
    pub fn group_kind(&self) -> &GroupKind {
        &self.0.kind
    }

    /// The object's kind.
    pub fn kind(&self) -> &str {
        &self.0.kind.kind
    }

    /// Empty for a cluster-scoped object.
    pub fn namespace(&self) -> &str {
        &self.0.namespace
    }

    /// The object's name.
    pub fn name(&self) -> &str {
        &self.0.name
    }
}

impl fmt::Display for ObjectKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.namespace() {
            "" => write!(f, "{} {}", self.kind(), self.name()),
            namespace => write!(f, "{} {namespace}/{}", self.kind(), self.name()),
        }
    }
}

/// The fields of an object that a resource selector matches.
#[derive(Clone, Copy, Debug)]
pub struct SelectorTarget<'a> {
    /// The object's `apiVersion`.
    pub(crate) api_version: &'a str,
    /// The object's kind.
    pub(crate) kind: &'a str,
    /// Empty for a cluster-scoped object.
    pub(crate) namespace: &'a str,
    /// The object's name.
    pub(crate) name: &'a str,
    /// The object's `metadata.labels`.
    pub(crate) labels: &'a Map<String, Value>,
}

static EMPTY_MAP: LazyLock<Map<String, Value>> = LazyLock::new(Map::new);

/// Accessors for the fields of every Kubernetes object. A missing or mistyped field is returned as
/// empty.
pub trait ObjectExt {
    /// The object as JSON.
    fn as_json(&self) -> &Value;

    /// `apiVersion`.
    fn api_version(&self) -> &str {
        self.as_json()["apiVersion"].as_str().unwrap_or_default()
    }

    /// `kind`.
    fn kind(&self) -> &str {
        self.as_json()["kind"].as_str().unwrap_or_default()
    }

    /// A string field of `metadata`, such as `uid`.
    fn get_metadata_field(&self, field: &str) -> &str {
        self.as_json()["metadata"][field]
            .as_str()
            .unwrap_or_default()
    }

    /// `metadata.name`.
    fn name(&self) -> &str {
        self.get_metadata_field("name")
    }

    /// `metadata.namespace`.
    fn namespace(&self) -> &str {
        self.get_metadata_field("namespace")
    }

    /// `metadata.resourceVersion`, or 0.
    fn resource_version(&self) -> u64 {
        self.get_metadata_field("resourceVersion")
            .parse()
            .unwrap_or_default()
    }

    /// `metadata.generation`, or 0.
    fn generation(&self) -> i64 {
        self.as_json()["metadata"]["generation"]
            .as_i64()
            .unwrap_or_default()
    }

    /// Whether `metadata.deletionTimestamp` is set.
    fn is_deleting(&self) -> bool {
        !self.get_metadata_field("deletionTimestamp").is_empty()
    }

    /// `metadata.labels`.
    fn labels(&self) -> &Map<String, Value> {
        self.as_json()["metadata"]["labels"]
            .as_object()
            .unwrap_or(&EMPTY_MAP)
    }

    /// Returns the value of the label `key`.
    fn get_label(&self, key: &str) -> Option<&str> {
        self.as_json()["metadata"]["labels"][key].as_str()
    }

    /// Returns the value of the annotation `key`.
    fn get_annotation(&self, key: &str) -> Option<&str> {
        self.as_json()["metadata"]["annotations"][key].as_str()
    }

    /// The entries of `metadata.managedFields`.
    fn iter_managed_fields(&self) -> impl Iterator<Item = &Value> {
        as_items(&self.as_json()["metadata"]["managedFields"]).iter()
    }

    /// Whether this is `kind` in `group`, at any version.
    fn is_group_kind(&self, group: &str, kind: &str) -> bool {
        self.kind() == kind && get_api_group(self.api_version()) == group
    }

    /// Builds the object's key.
    fn to_key(&self) -> ObjectKey {
        ObjectKey::new(
            self.api_version(),
            self.kind(),
            self.namespace(),
            self.name(),
        )
    }

    /// Returns the fields that a resource selector matches.
    fn as_selector_target(&self) -> SelectorTarget<'_> {
        SelectorTarget {
            api_version: self.api_version(),
            kind: self.kind(),
            namespace: self.namespace(),
            name: self.name(),
            labels: self.labels(),
        }
    }
}

impl ObjectExt for Value {
    fn as_json(&self) -> &Value {
        self
    }
}

/// Returns the items of `list`, or an empty slice if it is not an array.
pub fn as_items(list: &Value) -> &[Value] {
    list.as_array().map_or(&[], Vec::as_slice)
}

/// Sets `metadata.<map>[key]`, where `map` is `labels` or `annotations`. Replaces any value on that
/// path that is not an object.
pub fn set_metadata_entry(object: &mut Value, map: &str, key: &str, value: impl Into<String>) {
    let mut node = object;
    for segment in ["metadata", map, key] {
        if !node.is_object() {
            *node = Value::Object(Map::new());
        }
        node = &mut node[segment];
    }
    *node = Value::String(value.into());
}

/// Computes a short, stable hex digest. It is not keyed, so it must never be stored for a Secret's
/// content.
pub(crate) fn compute_digest(bytes: impl AsRef<[u8]>) -> String {
    hex::encode(&Sha256::digest(bytes)[..10])
}

/// Truncates `text` to at most `max_bytes`, including a trailing `...` if it was longer.
pub(crate) fn truncate_text(text: &str, max_bytes: usize) -> String {
    if text.len() <= max_bytes {
        return text.to_owned();
    }
    format!(
        "{}...",
        &text[..text.floor_char_boundary(max_bytes.saturating_sub(3))]
    )
}

/// Joins the first `max_count` of `names` with commas, and appends the number of omitted names.
pub(crate) fn format_truncated_list<T: ToString>(
    names: impl ExactSizeIterator<Item = T>,
    max_count: usize,
) -> String {
    let omitted_count = names.len().saturating_sub(max_count);
    let joined = names
        .take(max_count)
        .map(|name| name.to_string())
        .collect::<Vec<_>>()
        .join(", ");
    if omitted_count == 0 {
        joined
    } else {
        format!("{joined} and {omitted_count} more")
    }
}

/// Escapes the control characters in `text`, to prevent terminal escape injection and forged log
/// lines.
pub(crate) fn escape_control_chars(text: &str) -> String {
    let mut escaped = String::with_capacity(text.len());
    for character in text.chars() {
        if character.is_control() {
            escaped.extend(character.escape_default());
        } else {
            escaped.push(character);
        }
    }
    escaped
}
