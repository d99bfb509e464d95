//! The reverse index from dependencies to their dependent templates, built from bindings.

use std::collections::{BTreeSet, HashMap, HashSet};

use crate::api::binding::{
    BindingDependency, BindingSpec, ObjectRef, RemovalAction, SharedList, includes_cluster,
};
use crate::api::object::{ObjectKey, SelectorTarget};
use crate::api::selector;

/// Whether a binding was written by this hub. The clusters of a foreign one are only retained.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum BindingTrust {
    /// The binding records this hub's cluster UID.
    Trusted,
    /// The binding was restored from, or written by, another hub.
    Foreign,
}

impl super::PlanContext {
    /// [`Self::is_binding_trusted`] as a [`BindingTrust`].
    pub(crate) fn get_binding_trust(&self, spec: &BindingSpec) -> BindingTrust {
        if self.is_binding_trusted(spec) {
            BindingTrust::Trusted
        } else {
            BindingTrust::Foreign
        }
    }
}

/// The combined requirements of the templates that depend on one template.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct DependentDemand {
    /// The dependent templates.
    pub(crate) dependents: Vec<ObjectRef>,
    /// The clusters on which a dependent requires the template.
    pub(crate) clusters: BTreeSet<String>,
    /// The clusters on which a suspended or orphaned dependent requires the existing object.
    pub(crate) retained_clusters: BTreeSet<String>,
    /// Whether any dependent adopts existing member objects.
    pub(crate) overwrite: bool,
    /// Whether any dependent has `preserveResourcesOnDeletion`.
    pub(crate) preserve_on_deletion: bool,
}

#[derive(PartialEq)]
struct DependencyEntry {
    dependencies: Vec<BindingDependency>,
    dependent: ObjectRef,
    clusters: SharedList<String>,
    retained_clusters: SharedList<String>,
    overwrite: bool,
    preserve_on_deletion: bool,
}

/// Maps dependencies to the templates that require them.
#[derive(Default)]
pub(crate) struct DependencyIndex {
    entries_by_dependent: HashMap<ObjectKey, DependencyEntry>,
    /// The key of a dependency with a label selector has an empty name.
    dependents_by_dependency: HashMap<ObjectKey, BTreeSet<ObjectKey>>,
}

impl DependencyIndex {
    /// Sets the binding `spec` of `dependent`. Returns the dependencies whose demand may have
    /// changed.
    pub(crate) fn update_dependent(
        &mut self,
        dependent: &ObjectKey,
        spec: Option<&BindingSpec>,
        trust: BindingTrust,
    ) -> Vec<ObjectRef> {
        let entry = spec
            .filter(|spec| !spec.dependencies.is_empty())
            .map(|spec| build_dependency_entry(spec, trust));
        if self.entries_by_dependent.get(dependent) == entry.as_ref() {
            return Vec::new();
        }
        let mut affected = Vec::new();
        for dependency in self
            .entries_by_dependent
            .remove(dependent)
            .into_iter()
            .flat_map(|entry| entry.dependencies)
        {
            let key = dependency.object.to_key(dependent.namespace());
            if self
                .dependents_by_dependency
                .get_mut(&key)
                .is_some_and(|dependents| dependents.remove(dependent) && dependents.is_empty())
            {
                self.dependents_by_dependency.remove(&key);
            }
            affected.push(dependency.object);
        }
        if let Some(entry) = entry {
            for dependency in &entry.dependencies {
                self.dependents_by_dependency
                    .entry(dependency.object.to_key(dependent.namespace()))
                    .or_default()
                    .insert(dependent.clone());
                affected.push(dependency.object.clone());
            }
            self.entries_by_dependent.insert(dependent.clone(), entry);
        }
        affected
    }

    /// Combines the requirements of all dependents of `selector_target`.
    pub(crate) fn compute_demand(&self, selector_target: SelectorTarget<'_>) -> DependentDemand {
        let mut total_demand = DependentDemand::default();
        if self.dependents_by_dependency.is_empty() {
            return total_demand;
        }
        let keys = [selector_target.name, ""].map(|name| {
            ObjectKey::new(
                selector_target.api_version,
                selector_target.kind,
                selector_target.namespace,
                name,
            )
        });
        let dependents: BTreeSet<&ObjectKey> = keys
            .iter()
            .filter_map(|key| self.dependents_by_dependency.get(key))
            .flatten()
            .collect();
        // Most dependents have the same clusters, which are then added only once.
        let mut added_lists = HashSet::new();
        for entry in dependents
            .into_iter()
            .filter_map(|dependent| self.entries_by_dependent.get(dependent))
        {
            let scopes: Vec<&[String]> = (entry.dependencies.iter())
                .filter(|dependency| is_dependency_match(dependency, selector_target))
                .map(|dependency| dependency.clusters.as_slice())
                .collect();
            if scopes.is_empty() {
                continue;
            }
            total_demand.dependents.push(entry.dependent.clone());
            total_demand.overwrite |= entry.overwrite;
            total_demand.preserve_on_deletion |= entry.preserve_on_deletion;
            let addresses = [&entry.clusters, &entry.retained_clusters].map(|list| list.as_ptr());
            if !added_lists.insert((addresses, scopes.clone())) {
                continue;
            }
            let is_in_scope =
                |cluster: &&String| scopes.iter().any(|scope| includes_cluster(scope, cluster));
            total_demand
                .clusters
                .extend(entry.clusters.iter().filter(is_in_scope).cloned());
            total_demand
                .retained_clusters
                .extend(entry.retained_clusters.iter().filter(is_in_scope).cloned());
        }
        total_demand
    }
}

fn is_dependency_match(
    dependency: &BindingDependency,
    selector_target: SelectorTarget<'_>,
) -> bool {
    let ObjectRef {
        api_version,
        kind,
        name,
        ..
    } = &dependency.object;
    let matches_labels = || {
        dependency
            .label_selector
            .as_ref()
            .is_some_and(|labels| selector::matches_labels(labels, selector_target.labels))
    };
    api_version == selector_target.api_version
        && kind == selector_target.kind
        && (name == selector_target.name || (name.is_empty() && matches_labels()))
}

fn build_dependency_entry(spec: &BindingSpec, trust: BindingTrust) -> DependencyEntry {
    let is_trusted = trust == BindingTrust::Trusted;
    let mut clusters = Vec::new();
    let mut retained_clusters = Vec::new();
    let target_list = if is_trusted && spec.policy.is_some() {
        &mut clusters
    } else {
        &mut retained_clusters
    };
    target_list.extend(spec.list_target_clusters());
    for removal in &spec.pending_removals {
        let is_retained = !is_trusted || removal.decision.action == RemovalAction::Keep;
        let list = if is_retained {
            &mut retained_clusters
        } else {
            &mut clusters
        };
        list.extend(removal.clusters.iter().map(String::as_str));
    }
    let [clusters, retained_clusters] = [clusters, retained_clusters].map(|mut names| {
        names.sort();
        names.dedup();
        names.into_iter().map(str::to_owned).collect()
    });
    DependencyEntry {
        dependencies: spec.dependencies.clone(),
        dependent: spec.resource.object.clone(),
        clusters,
        retained_clusters,
        overwrite: spec.overwrite,
        preserve_on_deletion: spec.preserve_resources_on_deletion,
    }
}
