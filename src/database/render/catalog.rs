//! The hub objects that rendering reads in addition to the database.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::{Arc, OnceLock};

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::definition::{ClusterDefinitionSpec, ClusterVersionSpec, ConfigConstraintSpec};
use super::secret_record::MemberSecretRecord;
use super::spec::StringMap;
use super::template::TemplateFile;
use crate::api::object::{ObjectExt, ObjectKey};
use crate::api::{self, DecodeError, FieldError, KnownResource};

/// The hub's objects of [`Self::KINDS`]. Each is stored as JSON text and decoded once, on first
/// use.
#[derive(Clone, Default)]
pub struct DatabaseCatalog {
    /// Shared, so that a plan on another thread takes its copy in constant time.
    entries: Arc<HashMap<ObjectKey, Arc<CatalogEntry>>>,
}

impl DatabaseCatalog {
    /// The kinds that rendering may read.
    pub(crate) const KINDS: [KnownResource; 8] = [
        api::CLUSTER_DEFINITION,
        api::CLUSTER_VERSION,
        api::CONFIG_CONSTRAINT,
        api::SERVICE_DESCRIPTOR,
        api::DATABASE,
        api::CONFIG_MAP,
        api::SECRET,
        api::SERVICE_ACCOUNT,
    ];

    /// Whether `key` has one of [`Self::KINDS`].
    pub(crate) fn accepts_key(key: &ObjectKey) -> bool {
        Self::KINDS.iter().any(|kind| kind.matches_key(key))
    }

    /// Inserts or replaces the object `key`. Kinds other than [`Self::KINDS`] are ignored.
    pub fn insert(&mut self, key: &ObjectKey, json: &Arc<str>) {
        if Self::accepts_key(key) {
            Arc::make_mut(&mut self.entries).insert(
                key.clone(),
                Arc::new(CatalogEntry {
                    json: json.clone(),
                    ..CatalogEntry::default()
                }),
            );
        }
    }

    /// Removes the object `key`.
    pub(crate) fn remove(&mut self, key: &ObjectKey) {
        if self.entries.contains_key(key) {
            Arc::make_mut(&mut self.entries).remove(key);
        }
    }

    /// The object `key` as JSON.
    pub(crate) fn get_json(&self, key: &ObjectKey) -> Option<&str> {
        Some(&self.entries.get(key)?.json)
    }

    /// Returns the record in the Secret `key`; see [`MemberSecretRecord::build_secret_key`].
    pub(crate) fn get_record(
        &self,
        key: &ObjectKey,
    ) -> Result<Option<&MemberSecretRecord>, DecodeError> {
        self.entries
            .get(key)
            .map(|entry| entry.get_record(key))
            .transpose()
    }
}

impl<'a> FromIterator<&'a Value> for DatabaseCatalog {
    fn from_iter<I: IntoIterator<Item = &'a Value>>(objects: I) -> Self {
        let mut catalog = Self::default();
        for object in objects {
            catalog.insert(&object.to_key(), &object.to_string().into());
        }
        catalog
    }
}

/// A decoded `spec`, and the paths of its unknown fields.
pub(crate) type DecodedSpec<T> = Result<(T, Vec<String>), FieldError>;

#[derive(Default)]
pub(crate) struct CatalogEntry {
    json: Arc<str>,
    object: OnceLock<Value>,
    record: OnceLock<Box<Result<MemberSecretRecord, DecodeError>>>,
    definition: OnceLock<Box<DecodedSpec<ClusterDefinitionSpec>>>,
    version: OnceLock<Box<DecodedSpec<ClusterVersionSpec>>>,
    constraint: OnceLock<Box<DecodedSpec<Arc<ConfigConstraintSpec>>>>,
    files: OnceLock<BTreeMap<String, Arc<TemplateFile>>>,
}

impl CatalogEntry {
    pub(crate) fn get_object(&self) -> &Value {
        self.object
            .get_or_init(|| serde_json::from_str(&self.json).unwrap_or_default())
    }

    /// Does not cache the parsed Secret, because there is one for each member of each database.
    fn get_record(&self, key: &ObjectKey) -> Result<&MemberSecretRecord, DecodeError> {
        let decode_record = || {
            let secret = serde_json::from_str(&self.json)
                .map_err(|error| DecodeError::new(key.clone(), "data", &error))?;
            MemberSecretRecord::from_secret(&secret)
        };
        let record = self.record.get_or_init(|| Box::new(decode_record()));
        (**record).as_ref().map_err(Clone::clone)
    }

    fn decode_spec<T: DeserializeOwned>(&self) -> DecodedSpec<T> {
        api::decode_field(self.get_object(), "spec")
    }

    pub(crate) fn get_cluster_definition(&self) -> &DecodedSpec<ClusterDefinitionSpec> {
        self.definition.get_or_init(|| Box::new(self.decode_spec()))
    }

    pub(crate) fn get_cluster_version(&self) -> &DecodedSpec<ClusterVersionSpec> {
        self.version.get_or_init(|| Box::new(self.decode_spec()))
    }

    pub(crate) fn get_config_constraint(&self) -> &DecodedSpec<Arc<ConfigConstraintSpec>> {
        self.constraint.get_or_init(|| Box::new(self.decode_spec()))
    }

    /// Parses each value of a ConfigMap as a Go template.
    pub(crate) fn get_template_files(&self) -> &BTreeMap<String, Arc<TemplateFile>> {
        self.files.get_or_init(|| {
            let parse_file = |(name, text): (String, String)| {
                let file = TemplateFile::from_source(
                    format!("{}, key {name}", self.get_object().to_key()),
                    text,
                );
                (name, Arc::new(file))
            };
            extract_text_data(self.get_object())
                .into_iter()
                .map(parse_file)
                .collect()
        })
    }
}

/// Returns the UTF-8 values of a ConfigMap or a Secret.
pub(crate) fn extract_text_data(object: &Value) -> StringMap {
    let entries = |field: &str| {
        let map = object[field].as_object().into_iter().flatten();
        map.map(|(key, value)| (key.clone(), value.as_str().unwrap_or_default().to_owned()))
    };
    if object.kind() != api::SECRET.kind {
        return entries("data").collect();
    }
    let decode_entry = |(key, value)| {
        Some((
            key,
            String::from_utf8(BASE64_STANDARD.decode(value).ok()?).ok()?,
        ))
    };
    entries("data")
        .filter_map(decode_entry)
        .chain(entries("stringData"))
        .collect()
}

/// A catalog view that records the key of every lookup, including misses.
pub(crate) struct TrackingReader<'a> {
    catalog: &'a DatabaseCatalog,
    read_keys: RefCell<BTreeSet<ObjectKey>>,
}

impl<'a> TrackingReader<'a> {
    pub(crate) fn new(catalog: &'a DatabaseCatalog) -> Self {
        Self {
            catalog,
            read_keys: RefCell::default(),
        }
    }

    pub(crate) fn find_entry(
        &self,
        kind: KnownResource,
        namespace: &str,
        name: &str,
    ) -> Option<&'a Arc<CatalogEntry>> {
        let key = kind.build_key(namespace, name);
        let entry = self.catalog.entries.get(&key);
        self.read_keys.borrow_mut().insert(key);
        entry
    }

    pub(crate) fn require_entry(
        &self,
        kind: KnownResource,
        namespace: &str,
        name: &str,
    ) -> Result<&'a Arc<CatalogEntry>, String> {
        self.find_entry(kind, namespace, name)
            .ok_or_else(|| format!("{} not found", kind.build_key(namespace, name)))
    }

    /// Looks up the cluster-scoped object `name`, and decodes its spec with `get_spec`.
    pub(crate) fn resolve_spec<T>(
        &self,
        kind: KnownResource,
        name: &str,
        get_spec: fn(&CatalogEntry) -> &DecodedSpec<T>,
    ) -> Result<ResolvedSpec<'a, T>, String> {
        let entry = self.require_entry(kind, "", name)?;
        match get_spec(entry) {
            Ok((spec, unknown_fields)) => Ok(ResolvedSpec {
                object: entry.get_object(),
                spec,
                unknown_fields,
            }),
            Err(error) => Err(format!(
                "{} is invalid: {error}",
                entry.get_object().to_key()
            )),
        }
    }

    pub(crate) fn into_read_keys(self) -> BTreeSet<ObjectKey> {
        self.read_keys.into_inner()
    }
}

pub(crate) struct ResolvedSpec<'a, T> {
    pub(crate) object: &'a Value,
    pub(crate) spec: &'a T,
    pub(crate) unknown_fields: &'a [String],
}
