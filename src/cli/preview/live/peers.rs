//! Widens a live read to the templates that share a quota, a group or a disruption budget, and to
//! the objects that act on them.

use std::collections::HashSet;

use serde_json::Value;

use super::{HubReader, ListKey};
use crate::api::autoscaling::{CRON_FEDERATED_HPA, FEDERATED_HPA};
use crate::api::binding::WorkloadGroups;
use crate::api::multi_cluster_service::{SERVICE_EXPORT, SERVICE_IMPORT};
use crate::api::object::ObjectKey;
use crate::api::propagation::PRIORITY_CLASS;
use crate::api::quota::FEDERATED_QUOTA;
use crate::manifest::is_built_in;
use crate::preview::federation::references::{ObjectReference, list_object_references};
use crate::propagation::plan::DISRUPTION_BUDGET_KIND;
use crate::runtime::client::Error;
use crate::runtime::stderr::print_stderr;

impl HubReader<'_> {
    /// Reads the autoscalers and ServiceExports in scope, and the PriorityClasses if a policy names
    /// one. No plan needs them, so a kind that the user may not list is skipped.
    pub(crate) async fn read_federation_objects(&mut self) -> anyhow::Result<()> {
        let has_priority =
            (self.objects.values()).any(|object| object["spec"]["schedulePriority"].is_object());
        let kinds = [FEDERATED_HPA, CRON_FEDERATED_HPA, SERVICE_EXPORT];
        for kind in kinds
            .into_iter()
            .chain(has_priority.then_some(PRIORITY_CLASS))
        {
            let list_key = (kind.api_version.into(), kind.kind.into(), String::new());
            match self.list_objects(self.narrow_to_scope([list_key])).await {
                Err(error) if error.downcast_ref().is_some_and(Error::is_forbidden) => {
                    print_stderr!(
                        "note: the result omits {}, which you may not list",
                        kind.plural
                    );
                }
                result => _ = result?,
            }
        }
        Ok(())
    }

    /// Adds the peers of the filter's templates to it. Returns the lists of what autoscalers and
    /// shared Services act on, which no policy needs to select.
    pub(super) fn include_peers(&mut self, changes: &[Value]) -> Vec<ListKey> {
        let references: Vec<_> = (self.objects.values().chain(changes))
            .flat_map(list_object_references)
            .collect();
        // A reference to a kind that cannot be listed must not fail the previews of other objects.
        let is_listable = |reference: &&ObjectReference| {
            let (api_version, kind) = (
                reference.target_api_version.as_str(),
                reference.target.kind(),
            );
            !self
                .discovery
                .stale_api_versions
                .iter()
                .any(|stale| stale == api_version)
                && (!is_built_in(api_version, kind)
                    || api_version == "apps/v1"
                    || ["Service", "ReplicationController"].contains(&kind))
        };
        let list_keys = (references.iter().filter(is_listable))
            .map(|reference| {
                let target = &reference.target;
                let api_version = reference.target_api_version.clone();
                (api_version, target.kind().into(), target.namespace().into())
            })
            .collect();
        let Some(filter) = &mut self.template_filter else {
            return list_keys;
        };
        // A ServiceImport leads to its Service in two steps, and back.
        for _ in 0..2 {
            for ObjectReference { source, target, .. } in &references {
                if filter.contains_key(source) || filter.contains_key(target) {
                    filter.insert_key(source.clone());
                    filter.insert_key(target.clone());
                }
                if SERVICE_EXPORT.matches_key(source) && filter.contains_key(source) {
                    filter.insert_key(SERVICE_IMPORT.build_key(source.namespace(), source.name()));
                }
            }
        }
        let requested_keys: Vec<ObjectKey> = filter.iter_all_keys().cloned().collect();
        for quota in requested_keys
            .iter()
            .filter(|key| FEDERATED_QUOTA.matches_key(key))
        {
            filter.insert_namespace(quota.namespace());
        }
        let namespaces: HashSet<&str> = requested_keys.iter().map(ObjectKey::namespace).collect();
        let bindings: Vec<_> = (self.bindings.iter())
            .filter(|(key, _)| namespaces.contains(key.namespace()))
            .map(|(_, binding)| (binding.get_template_key(), &binding.spec))
            .collect();
        let is_budget = |key: &ObjectKey| key.kind() == DISRUPTION_BUDGET_KIND.1;
        let budget_namespaces: HashSet<&str> =
            (bindings.iter().map(|(key, _)| key).chain(&requested_keys))
                .filter(|key| is_budget(key))
                .map(ObjectKey::namespace)
                .collect();
        for (key, spec) in &bindings {
            let is_in_budget = is_budget(key)
                || (!spec.pod_labels.is_empty() && budget_namespaces.contains(key.namespace()));
            if is_in_budget
                || !spec.quota_usage.is_empty()
                || spec.workload_groups != WorkloadGroups::default()
            {
                filter.insert_key(key.clone());
            }
        }
        list_keys
    }
}
