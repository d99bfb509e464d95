//! Turns the output of a render into the manifests of a member.

use std::borrow::Cow;
use std::collections::{BTreeSet, HashSet};
use std::sync::Arc;

use serde_json::{Value, json};

use super::hook::{self, HookSettings};
use super::{ReleaseRecord, limits};
use crate::api::binding::BindingDependency;
use crate::api::cluster::Cluster;
use crate::api::object::{GroupKind, ObjectExt, ObjectKey};
use crate::api::secret::merge_string_data;
use crate::api::{NAMESPACE, budget};
use crate::application::RenderOutput;
use crate::application::sensitive::retain_sensitive_fields;
use crate::propagation::interpreter;
use crate::propagation::plan::eligibility::BUILT_IN_NAMESPACES;
use crate::propagation::plan::expander::ExpansionInput;
use crate::propagation::plan::{
    RenderGroup, RenderOutcome, RenderedManifest, SuspendReason, TemplateUsage, list_dependencies,
};

/// One object of an output after its overrides.
#[derive(Clone)]
pub(super) struct RenderedObject {
    manifest: Arc<RenderedManifest>,
    /// Empty unless the policy has `propagateDeps`.
    dependencies: Vec<BindingDependency>,
    /// The Role that a RoleBinding of an Application binds.
    bound_role: Option<String>,
}

pub(super) struct ManifestBuilder<'a> {
    pub(super) expansion: ExpansionInput<'a>,
    pub(super) output: &'a RenderOutput,
    pub(super) record: &'a ReleaseRecord,
    /// The release's namespace.
    pub(super) namespace: &'a str,
    pub(super) cluster_scoped_kinds: BTreeSet<GroupKind>,
}

impl<'a> ManifestBuilder<'a> {
    fn get_application(&self) -> &ObjectKey {
        &self.expansion.input.template.key
    }

    fn is_namespaced(&self) -> bool {
        !self.get_application().namespace().is_empty()
    }

    /// Corrects the scope of `object`. `None` for a hook that never runs.
    fn prepare_object<'o>(&self, mut object: Cow<'o, Value>) -> Option<Cow<'o, Value>> {
        if HookSettings::from_object(&object).is_some_and(|settings| !settings.can_run()) {
            return None;
        }
        let kind = GroupKind::new(object.api_version(), object.kind());
        if self.cluster_scoped_kinds.contains(&kind)
            && let Some(Value::Object(metadata)) = object.to_mut().get_mut("metadata")
        {
            metadata.remove("namespace");
        }
        Some(object)
    }

    /// One entry for each object of the output. `None` if it has a generated value or is dropped.
    pub(super) fn list_shared_objects(&self) -> Vec<Option<Cow<'a, Value>>> {
        let prepare_shared = |(index, object)| {
            (self.prepare_object(Cow::Borrowed(object)))
                .filter(|_| !self.output.is_generated(index))
        };
        self.output
            .objects
            .iter()
            .enumerate()
            .map(prepare_shared)
            .collect()
    }

    /// Applies the overrides of `cluster`, which stands for its whole partition.
    pub(super) fn render_shared_objects(
        &self,
        objects: &[Option<Cow<'_, Value>>],
        cluster: &Cluster,
    ) -> Result<Vec<Option<RenderedObject>>, SuspendReason> {
        let render_entry = |object: &Option<Cow<'_, Value>>| match object {
            Some(object) => self.render_object(object, cluster, None),
            None => Ok(None),
        };
        objects.iter().map(render_entry).collect()
    }

    /// `None` if an override omits `original`.
    fn render_object(
        &self,
        original: &Value,
        cluster: &Cluster,
        usage: Option<&mut TemplateUsage>,
    ) -> Result<Option<RenderedObject>, SuspendReason> {
        let _budget = budget::fork_render();
        let mut object = match self.expansion.apply_overrides(original, cluster, usage)? {
            Some(overridden) if overridden.is_omitted => return Ok(None),
            Some(mut overridden) => {
                retain_sensitive_fields(original, &mut overridden.object);
                overridden.object
            }
            None => original.clone(),
        };
        let mut bound_role = None;
        let mut dependencies = Vec::new();
        if self.is_namespaced() {
            // Only a ClusterOverridePolicy can change what is checked, and it has no such limit.
            let is_offline =
                self.expansion.context.is_preview() && cluster.status.api_enablements.is_empty();
            let admin = limits::AdminRole((!is_offline).then_some(cluster));
            limits::check_object(original, self.namespace, admin)
                .map_err(SuspendReason::from_error)?;
            bound_role = limits::get_bound_role(original).map(str::to_owned);
            if self.expansion.scheduling.has_propagate_deps() {
                dependencies = list_dependencies(self.expansion.context, &object)
                    .map_err(SuspendReason::from_error)?;
            }
        }
        merge_string_data(&mut object);
        if HookSettings::from_object(&object).is_some() {
            hook::replace_job_ttl(&mut object);
        }
        // No field was assigned by the hub, and finalizers are the chart's own.
        let finalizers = object["metadata"].get("finalizers").cloned();
        interpreter::sanitize_manifest(&mut object, &json!({}));
        if let Some(finalizers) = finalizers {
            object["metadata"]["finalizers"] = finalizers;
        }
        Ok(Some(RenderedObject {
            manifest: Arc::new(self.render_manifest(&object)?),
            dependencies,
            bound_role,
        }))
    }

    /// Any object can contain a value from a Secret, so each fingerprint is keyed.
    fn render_manifest(&self, object: &Value) -> Result<RenderedManifest, SuspendReason> {
        let mut manifest = self.expansion.render_manifest(object)?;
        let catalog = &self.expansion.context.applications;
        manifest.fingerprint = catalog.compute_keyed_digest(manifest.fingerprint.as_bytes());
        Ok(manifest)
    }

    /// Builds the group of `clusters` from the `shared` objects and their `generated` ones.
    pub(super) fn build_group(
        &self,
        shared: &[Option<RenderedObject>],
        generated: Vec<(usize, Value)>,
        clusters: &[Arc<Cluster>],
        usage: &mut TemplateUsage,
    ) -> Result<RenderGroup, SuspendReason> {
        let mut objects = shared.to_vec();
        for (index, object) in generated {
            if let Some(object) = self.prepare_object(Cow::Owned(object)) {
                objects[index] = self.render_object(&object, &clusters[0], Some(usage))?;
            }
        }
        let objects: Vec<RenderedObject> = objects.into_iter().flatten().collect();
        let mut manifests: Vec<_> = objects
            .iter()
            .map(|object| object.manifest.clone())
            .collect();
        let namespace_key = NAMESPACE.build_key("", self.namespace);
        if !self.is_namespaced()
            && !BUILT_IN_NAMESPACES.contains(&self.namespace)
            && manifests
                .iter()
                .all(|manifest| manifest.key != namespace_key)
        {
            let metadata = json!({"name": self.namespace});
            let object = json!({"apiVersion": "v1", "kind": NAMESPACE.kind, "metadata": metadata});
            // An existing Namespace is used, and never adopted.
            let manifest = RenderedManifest {
                overwrite: false,
                ..self.render_manifest(&object)?
            };
            manifests.insert(0, Arc::new(manifest));
        }
        let record = self
            .record
            .to_object(self.get_application(), self.namespace);
        manifests.push(Arc::new(self.render_manifest(&record)?));

        let mut keys = HashSet::new();
        if let Some(duplicate) = manifests
            .iter()
            .find(|manifest| !keys.insert(&manifest.key))
        {
            return Err(SuspendReason::from_error(format!(
                "{} is rendered twice",
                duplicate.key
            )));
        }
        let mut dependencies = Vec::new();
        for object in &objects {
            if let Some(role) = &object.bound_role
                && !keys.contains(&limits::build_role_key(self.namespace, role))
            {
                return Err(SuspendReason::from_error(format!(
                    "{} binds the Role {role:?}, which the Application does not render",
                    object.manifest.key
                )));
            }
            for dependency in &object.dependencies {
                if !keys.contains(&dependency.object.to_key(self.namespace))
                    && !dependencies.contains(dependency)
                {
                    dependencies.push(dependency.clone());
                }
            }
        }
        Ok(RenderGroup {
            dependencies,
            ..RenderGroup::new(clusters.to_vec(), RenderOutcome::Manifests(manifests))
        })
    }
}
