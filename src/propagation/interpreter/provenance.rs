//! Determines which fields of a stored template the user set explicitly.
//!
//! A server-side apply owns only the fields of its manifest, and a client-side apply stores its
//! manifest in an annotation. A create or an update also owns the defaults, and an atomic list is
//! owned as a whole, so those are inconclusive.

use foldhash::HashMap;
use serde_json::{Map, Value};

use super::defaults::{DEFAULTED_FIELDS, has_built_in_defaults};
use super::ownership::{has_managed_fields, iter_user_field_sets};
use super::sanitize::get_member_managed_fields;
use crate::api::labels::LAST_APPLIED;
use crate::api::object::{ObjectExt, as_items};
use crate::manifest::is_built_in;

/// The items of a list have a few sets of key fields, which differ by their optional fields.
const MAX_KEY_FIELD_SETS: usize = 16;

/// The FNV-1a hash of a field path, which needs far less memory than the path. A collision only
/// causes a default to be preserved.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct PathHash(u32);

impl PathHash {
    fn append_segment(self, segment: &[u8]) -> Self {
        Self(segment.iter().chain(b"/").fold(self.0, |hash, byte| {
            (hash ^ u32::from(*byte)).wrapping_mul(0x0100_0193)
        }))
    }
}

/// A value in a template, with its path.
#[derive(Clone, Copy)]
pub(super) struct TemplateNode<'a> {
    pub(crate) value: &'a Value,
    path: PathHash,
}

impl<'a> TemplateNode<'a> {
    pub(crate) fn new(template: &'a Value) -> Self {
        Self {
            value: template,
            path: PathHash(0x811c_9dc5),
        }
    }

    pub(crate) fn get_field(self, name: &str) -> Self {
        Self {
            value: &self.value[name],
            path: self.path.append_segment(name.as_bytes()),
        }
    }

    /// The node at a JSON Pointer that has no index and no escape.
    pub(crate) fn get_descendant(self, pointer: &str) -> Self {
        pointer.split('/').skip(1).fold(self, Self::get_field)
    }

    fn get_item(self, index: usize) -> Self {
        Self {
            value: &self.value[index],
            path: self.path.append_segment(&index.to_le_bytes()),
        }
    }
}

/// Finds the items of a template's list in constant time. Its indexes are built on first use.
pub(super) struct ItemFinder<'a> {
    list: TemplateNode<'a>,
    indices_by_identity: Option<HashMap<ItemIdentity<'a>, usize>>,
    /// By the names of the key fields, and then by their values.
    indices_by_key: HashMap<Vec<String>, HashMap<Vec<Value>, usize>>,
}

#[derive(PartialEq, Eq, Hash)]
enum ItemIdentity<'a> {
    Name(&'a str),
    Content(&'a Value),
}

impl<'a> ItemIdentity<'a> {
    fn new(item: &'a Value) -> Self {
        item["name"]
            .as_str()
            .map_or(Self::Content(item), Self::Name)
    }
}

impl<'a> ItemFinder<'a> {
    pub(crate) fn new(list: TemplateNode<'a>) -> Self {
        Self {
            list,
            indices_by_identity: None,
            indices_by_key: HashMap::default(),
        }
    }

    /// The items with their indices, last first, so that a map retains the first of equal keys.
    fn iter_reversed_items(list: TemplateNode<'a>) -> impl Iterator<Item = (usize, &'a Value)> {
        as_items(list.value).iter().enumerate().rev()
    }

    /// The node that corresponds to `item`, which is at `index` in another version of the list.
    pub(crate) fn find_item(&mut self, item: &Value, index: usize) -> TemplateNode<'a> {
        let list = self.list;
        let identity = ItemIdentity::new(item);
        if identity == ItemIdentity::new(&list.value[index]) {
            return list.get_item(index);
        }
        let indices = &*self.indices_by_identity.get_or_insert_with(|| {
            Self::iter_reversed_items(list)
                .map(|(index, item)| (ItemIdentity::new(item), index))
                .collect()
        });
        list.get_item(indices.get(&identity).copied().unwrap_or(index))
    }

    /// The item that `key`, the JSON of a `k:` entry in `managedFields`, identifies.
    fn find_item_by_key(&mut self, key: &str) -> Option<TemplateNode<'a>> {
        let list = self.list;
        let key: Map<String, Value> = serde_json::from_str(key).ok()?;
        let (names, values): (Vec<_>, Vec<_>) = key.into_iter().unzip();
        if !self.indices_by_key.contains_key(&names)
            && self.indices_by_key.len() >= MAX_KEY_FIELD_SETS
        {
            return None;
        }
        let indices = self
            .indices_by_key
            .entry(names)
            .or_insert_with_key(|names| {
                let get_key = |item: &Value| names.iter().map(|name| item[name].clone()).collect();
                Self::iter_reversed_items(list)
                    .map(|(index, item)| (get_key(item), index))
                    .collect()
            });
        Some(list.get_item(*indices.get(&values)?))
    }
}

/// The explicitly set fields of a template, among those that could be defaults or be stripped.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct FieldProvenance {
    source: ProvenanceSource,
    /// Sorted, for binary search.
    explicit_paths: Box<[PathHash]>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum ProvenanceSource {
    /// The template was read from a file, so it has no defaults.
    File,
    /// Every field manager of `spec` used server-side or client-side apply.
    Applied,
    /// A field manager used create or update, so its fields are indistinguishable from defaults.
    Updated,
}

impl FieldProvenance {
    /// Reads the `managedFields` and the last-applied annotation of `template`.
    pub(crate) fn from_object(template: &Value) -> Self {
        if !has_managed_fields(template) {
            return Self {
                source: ProvenanceSource::File,
                explicit_paths: Box::default(),
            };
        }
        let root = TemplateNode::new(template);
        let is_custom = !is_built_in(template.api_version(), template.kind());
        let scope = if is_custom {
            CollectorScope::AllFields
        } else {
            CollectorScope::DefaultedFields
        };
        let mut collector = ExplicitPathCollector {
            scope,
            explicit_paths: Vec::new(),
        };
        let mut source = ProvenanceSource::Applied;
        if is_custom || has_built_in_defaults(template) {
            let manifest = template
                .get_annotation(LAST_APPLIED)
                .and_then(|text| serde_json::from_str::<Value>(text).ok());
            if let Some(manifest) = &manifest {
                collector.visit_manifest(root, "", manifest);
            }
            let last_applied_key = format!("f:{LAST_APPLIED}");
            for entry in template.iter_managed_fields() {
                let fields = &entry["fieldsV1"];
                if entry["operation"] == "Apply" {
                    collector.visit_field_set(root, "", fields, ManagedFieldsOperation::Apply);
                    continue;
                }
                if is_custom {
                    collector.visit_field_set(root, "", fields, ManagedFieldsOperation::Update);
                }
                if fields["f:spec"].is_object()
                    && fields["f:metadata"]["f:annotations"][&last_applied_key].is_null()
                {
                    source = ProvenanceSource::Updated;
                }
            }
        }
        // These fields have no defaults, so an owner other than a controller set them explicitly.
        for (parent, name) in get_member_managed_fields(template)
            .iter()
            .flat_map(|fields| fields.iter_paths())
        {
            let path = || parent.split('/').skip(1).chain([name]);
            let is_owner = |fields: &Value| {
                !path()
                    .fold(fields, |set, name| &set[format!("f:{name}")])
                    .is_null()
            };
            if iter_user_field_sets(template).any(is_owner) {
                collector
                    .explicit_paths
                    .push(path().fold(root, TemplateNode::get_field).path);
            }
        }
        collector.explicit_paths.sort_unstable();
        collector.explicit_paths.dedup();
        Self {
            source,
            explicit_paths: collector.explicit_paths.into(),
        }
    }

    /// Whether the template was read from a file and not from an API server.
    pub(super) fn is_from_file(&self) -> bool {
        self.source == ProvenanceSource::File
    }

    /// Whether the user is known to have set `node`.
    pub(super) fn is_explicit(&self, node: TemplateNode) -> bool {
        self.is_from_file() || self.explicit_paths.binary_search(&node.path).is_ok()
    }

    /// Whether the user is known to have omitted `node`, which must be outside any atomic list.
    pub(super) fn is_omitted(&self, node: TemplateNode) -> bool {
        node.value.is_null()
            || (self.source == ProvenanceSource::Applied && !self.is_explicit(node))
    }
}

#[derive(Clone, Copy, PartialEq)]
enum CollectorScope {
    /// A custom kind's schema can default any field.
    AllFields,
    DefaultedFields,
}

#[derive(Clone, Copy, PartialEq)]
enum ManagedFieldsOperation {
    Apply,
    Update,
}

struct ExplicitPathCollector {
    scope: CollectorScope,
    explicit_paths: Vec<PathHash>,
}

impl ExplicitPathCollector {
    fn record_path(&mut self, node: TemplateNode, parent_name: &str, name: &str) {
        if self.scope == CollectorScope::AllFields
            || DEFAULTED_FIELDS.contains(&name)
            || DEFAULTED_FIELDS.contains(&parent_name)
        {
            self.explicit_paths.push(node.path);
        }
    }

    /// `node_name` is the name of the field that contains `node`, and is empty for the root.
    fn visit_manifest(&mut self, node: TemplateNode, node_name: &str, manifest: &Value) {
        let mut items = ItemFinder::new(node);
        for (index, item) in as_items(manifest).iter().enumerate() {
            self.visit_manifest(items.find_item(item, index), node_name, item);
        }
        let fields = manifest.as_object().into_iter().flatten();
        for (name, value) in fields
            .filter(|(name, value)| !value.is_null() && !is_metadata_or_status(node_name, name))
        {
            let child = node.get_field(name);
            self.record_path(child, node_name, name);
            self.visit_manifest(child, name, value);
        }
    }

    fn visit_field_set(
        &mut self,
        node: TemplateNode,
        node_name: &str,
        fields: &Value,
        operation: ManagedFieldsOperation,
    ) {
        // An update that did not create the map (the key ".") does not own its existing defaults,
        // so the fields that it owns are explicit.
        let is_conclusive = operation == ManagedFieldsOperation::Apply
            || !(node_name.is_empty() || fields.get(".").is_some());
        let mut items = ItemFinder::new(node);
        for (key, child_fields) in fields.as_object().into_iter().flatten() {
            if let Some(name) = key
                .strip_prefix("f:")
                .filter(|name| !is_metadata_or_status(node_name, name))
            {
                let child = node.get_field(name);
                if is_conclusive {
                    self.record_path(child, node_name, name);
                }
                self.visit_field_set(child, name, child_fields, operation);
            } else if let Some(item) = key
                .strip_prefix("k:")
                .and_then(|key| items.find_item_by_key(key))
            {
                self.visit_field_set(item, node_name, child_fields, operation);
            }
        }
    }
}

/// These subtrees are skipped: `metadata` has no defaults, and `status` is never applied.
fn is_metadata_or_status(parent_name: &str, name: &str) -> bool {
    parent_name.is_empty() && matches!(name, "metadata" | "status")
}
