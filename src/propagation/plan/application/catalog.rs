//! The applications, render outputs and generated values that a plan reads.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use ring::hmac;
use serde_json::Value;

use super::{DeletionHooks, storage};
use crate::api::application::{ApplicationSpec, is_application_key};
use crate::api::labels::SYSTEM_NAMESPACE;
use crate::api::object::{ObjectExt, ObjectKey, compute_digest};
use crate::api::{SECRET, budget};
use crate::application::references::ApiTests;
use crate::application::{MemberValues, RenderOutput, RenderRequest};

/// The outputs of one application that are retained without being in use, so that reverting an edit
/// needs no repository.
const MAX_UNUSED_OUTPUT_COUNT: usize = 6;
/// An upper estimate of the time to decode one byte of a stored output.
const DECODE_TIME_PER_BYTE: Duration = Duration::from_nanos(200);

struct StoredSecret {
    json: Arc<str>,
    resource_version: u64,
    /// Set in the first chunk of an output, once that is decoded.
    output: OnceLock<Arc<RenderOutput>>,
    api_tests: OnceLock<ApiTests>,
    deletion_hooks: OnceLock<Arc<DeletionHooks>>,
}

/// Where the output of a request is, or will be.
pub(super) struct OutputLocation {
    /// The key of the output's first Secret.
    pub(super) key: ObjectKey,
    /// Equal for requests that can use the same output, as far as is known.
    pub(super) equivalence_class: String,
}

/// The cached inputs of the plans of applications. A clone shares the large parts.
#[derive(Clone, Default)]
pub(crate) struct ApplicationCatalog {
    /// `None` in a preview.
    hash_key: Option<hmac::Key>,
    /// The `dependsOn` of each application.
    dependencies: Arc<HashMap<ObjectKey, Vec<ObjectKey>>>,
    /// By name.
    secrets: Arc<BTreeMap<String, Arc<StoredSecret>>>,
    /// The outputs of a preview, which stores none.
    preview_outputs: HashMap<ObjectKey, Arc<RenderOutput>>,
    /// The last error of each task, by the key of the Secret that it writes.
    pub(crate) task_errors: HashMap<ObjectKey, String>,
}

impl ApplicationCatalog {
    /// An empty catalog whose digests are keyed with the hub's `hash_key`.
    pub(crate) fn from_hash_key(hash_key: hmac::Key) -> Self {
        Self {
            hash_key: Some(hash_key),
            ..Self::default()
        }
    }

    /// Whether `key` names an application, or a Secret that stores the results of one.
    pub(crate) fn accepts_key(key: &ObjectKey) -> bool {
        is_application_key(key) || storage::is_storage_key(key)
    }

    /// Inserts or replaces the object `key`, if [`Self::accepts_key`] holds.
    pub(crate) fn insert(&mut self, key: &ObjectKey, json: &Arc<str>, resource_version: u64) {
        if is_application_key(key) {
            let object: Value = serde_json::from_str(json).unwrap_or_default();
            let dependencies = ApplicationSpec::from_object(&object)
                .map(|spec| spec.list_dependency_keys(&object.to_key()));
            Arc::make_mut(&mut self.dependencies)
                .insert(key.clone(), dependencies.unwrap_or_default());
        } else if storage::is_storage_key(key) {
            let secret = StoredSecret {
                json: json.clone(),
                resource_version,
                output: OnceLock::new(),
                api_tests: OnceLock::new(),
                deletion_hooks: OnceLock::new(),
            };
            Arc::make_mut(&mut self.secrets).insert(key.name().to_owned(), Arc::new(secret));
        }
    }

    /// Removes the object `key`.
    pub(crate) fn remove(&mut self, key: &ObjectKey) {
        if is_application_key(key) {
            Arc::make_mut(&mut self.dependencies).remove(key);
        } else if storage::is_storage_key(key) {
            Arc::make_mut(&mut self.secrets).remove(key.name());
        }
    }

    /// Records the result of a render that a preview ran for `application`.
    pub(crate) fn insert_output(
        &mut self,
        application: &ObjectKey,
        request: &RenderRequest,
        result: Result<RenderOutput, String>,
    ) {
        let key = self.locate_output(application, request).key;
        match result {
            Ok(output) => _ = self.preview_outputs.insert(key, Arc::new(output)),
            Err(error) => _ = self.task_errors.insert(key, error),
        }
    }

    /// A digest from which a Secret value in `content` cannot be guessed.
    pub(crate) fn compute_keyed_digest(&self, content: &[u8]) -> String {
        match &self.hash_key {
            Some(key) => compute_digest(hmac::sign(key, content)),
            None => compute_digest(content),
        }
    }

    /// Finds the output of `request`. One that was rendered for other APIs is valid too, if the
    /// chart tests none of those that differ.
    pub(super) fn locate_output(
        &self,
        application: &ObjectKey,
        request: &RenderRequest,
    ) -> OutputLocation {
        let digest = self.compute_keyed_digest(&serde_json::to_vec(request).unwrap_or_default());
        let prefix = format!("{}{digest}-", storage::format_output_prefix(application));
        let own_name = prefix.clone() + &compute_digest(request.api_versions.join(" "));
        let own_key = SECRET.build_key(SYSTEM_NAMESPACE, &own_name);
        // Until one output tells which APIs the chart tests, the others wait for it.
        let mut equivalence_class = prefix.clone();
        let candidates = (self.secrets.range(prefix.clone()..))
            .take_while(|(name, _)| name.starts_with(&prefix))
            .filter(|(name, _)| storage::get_output_name(name) == name.as_str());
        for (name, secret) in candidates {
            let decode_tests =
                || storage::decode_api_tests(&serde_json::from_str(&secret.json).ok()?);
            let Some(tests) = secret.api_tests.get_or_init(decode_tests) else {
                equivalence_class.clone_from(&own_name);
                break;
            };
            let results: Vec<bool> = (tests.keys())
                .map(|api| request.api_versions.binary_search(api).is_ok())
                .collect();
            if tests.values().eq(&results) {
                return OutputLocation {
                    key: SECRET.build_key(SYSTEM_NAMESPACE, name),
                    equivalence_class: name.clone(),
                };
            }
            equivalence_class = format!("{prefix}{results:?}");
        }
        // A preview renders in one pass, and a failure can be caused by the APIs.
        if self.hash_key.is_none() || self.task_errors.contains_key(&own_key) {
            equivalence_class = own_name;
        }
        OutputLocation {
            key: own_key,
            equivalence_class,
        }
    }

    /// The deletion hooks that were last stored for `application`.
    pub(crate) fn get_deletion_hooks(&self, application: &ObjectKey) -> Arc<DeletionHooks> {
        let key = storage::build_hooks_key(application);
        let decode_hooks = || {
            let hooks = (self.parse_secret(&key).as_ref()).and_then(storage::decode_deletion_hooks);
            Arc::new(hooks.unwrap_or_default())
        };
        (self.secrets.get(key.name()))
            .map(|secret| secret.deletion_hooks.get_or_init(decode_hooks).clone())
            .unwrap_or_default()
    }

    fn parse_secret(&self, key: &ObjectKey) -> Option<Value> {
        serde_json::from_str(&self.secrets.get(key.name())?.json).ok()
    }

    /// `Ok(None)` if the output is not stored. Fails if the plan has no time to decode it.
    pub(super) fn get_output(&self, key: &ObjectKey) -> Result<Option<Arc<RenderOutput>>, String> {
        let Some(secret) = self.secrets.get(key.name()) else {
            return Ok(self.preview_outputs.get(key).cloned());
        };
        if let Some(output) = secret.output.get() {
            return Ok(Some(output.clone()));
        }
        budget::check_worst_case(DECODE_TIME_PER_BYTE * secret.json.len().min(1 << 20) as u32)?;
        let output = storage::decode_output(key, &|key| self.parse_secret(key));
        Ok(output.map(|output| secret.output.get_or_init(|| Arc::new(output)).clone()))
    }

    /// The generated values in the Secret `key`, and its resource version if it exists.
    pub(super) fn get_values(
        &self,
        key: &ObjectKey,
    ) -> Result<(MemberValues, Option<u64>), String> {
        let Some(secret) = self.secrets.get(key.name()) else {
            return Ok((MemberValues::default(), None));
        };
        let values = (self.parse_secret(key).as_ref()).and_then(storage::decode_values);
        let values = values.ok_or_else(|| {
            format!("cannot decode {key}; delete it to read the generated values from the member")
        })?;
        Ok((values, Some(secret.resource_version)))
    }

    /// A chain of `dependsOn` from `application` back to itself. `read_keys` receives the
    /// applications that the result depends on.
    pub(super) fn find_dependency_cycle(
        &self,
        application: &ObjectKey,
        dependencies: &[ObjectKey],
        read_keys: &mut BTreeSet<ObjectKey>,
    ) -> Option<Vec<ObjectKey>> {
        let mut dependents: HashMap<&ObjectKey, &ObjectKey> = HashMap::new();
        let mut edges: Vec<_> = dependencies.iter().map(|key| (application, key)).collect();
        while let Some((dependent, key)) = edges.pop() {
            if key == application {
                let chain =
                    std::iter::successors(Some(dependent), |key| dependents.get(key).copied());
                let mut cycle: Vec<_> = [key].into_iter().chain(chain).cloned().collect();
                cycle.reverse();
                return Some(cycle);
            }
            if !dependents.contains_key(key) {
                dependents.insert(key, dependent);
                read_keys.insert(key.clone());
                let next_keys = self.dependencies.get(key).into_iter().flatten();
                edges.extend(next_keys.map(|next_key| (key, next_key)));
            }
        }
        None
    }

    /// Frees the decoded outputs of `application` that are not among `used_keys`, and returns the
    /// Secrets of the oldest ones beyond the retention limit.
    pub(crate) fn evict_unused_outputs(
        &mut self,
        application: &ObjectKey,
        used_keys: &BTreeSet<ObjectKey>,
    ) -> Vec<ObjectKey> {
        let prefix = storage::format_output_prefix(application);
        let mut unused_outputs: BTreeMap<&str, Vec<_>> = BTreeMap::new();
        let secrets = self.secrets.range(prefix.clone()..);
        for (name, secret) in secrets.take_while(|(name, _)| name.starts_with(&prefix)) {
            let output_name = storage::get_output_name(name);
            if !used_keys.contains(&SECRET.build_key(SYSTEM_NAMESPACE, output_name)) {
                let chunk = (SECRET.build_key(SYSTEM_NAMESPACE, name), secret.clone());
                unused_outputs.entry(output_name).or_default().push(chunk);
            }
        }
        let mut unused_outputs: Vec<_> = unused_outputs.into_values().collect();
        unused_outputs.sort_by_key(|chunks| std::cmp::Reverse(chunks[0].1.resource_version));
        for (key, secret) in unused_outputs.iter().flatten() {
            if secret.output.get().is_some() {
                self.insert(key, &secret.json, secret.resource_version);
            }
        }
        let expired_outputs = unused_outputs.into_iter().skip(MAX_UNUSED_OUTPUT_COUNT);
        expired_outputs.flatten().map(|(key, _)| key).collect()
    }
}
