//! Aggregates the status of an application from its release on each member.

use indexmap::IndexMap;
use jiff::Timestamp;
use serde::Deserialize;
use serde_json::{Value, json};

use super::{MemberWork, PropagationStatus};
use crate::api::application::status::{ApplicationClusterStatus, ApplicationStatus};
use crate::api::binding::ResourceBinding;
use crate::api::condition::{self, MAX_MESSAGE_BYTES};
use crate::api::object::{ObjectExt, truncate_text};
use crate::propagation::plan::{PlanContext, ReleaseRecord, ResourceTemplate};
use crate::propagation::sync;

const MAX_WARNINGS: usize = 32;

impl MemberWork {
    /// Whether the member has reported that it applied all objects of this work.
    fn is_release_applied(&self) -> bool {
        self.iter_item_statuses().is_some_and(|mut statuses| {
            statuses.all(|(item, status)| !item.is_apply() || status.state.is_applied())
        })
    }

    /// The versions of the dispatched release. `None` if the work applies nothing.
    fn describe_release(&self) -> Option<ApplicationClusterStatus> {
        let (_, item) = sync::find_record_item(&self.work)?;
        let record = ReleaseRecord::from_manifest(&item.get_manifest()?.rendered);
        Some(ApplicationClusterStatus {
            chart_version: record.chart_version,
            app_version: record.app_version,
            revision: sync::compute_release_revision(&self.work),
            ..ApplicationClusterStatus::default()
        })
    }
}

impl PropagationStatus {
    /// Computes the desired status of the application `template`. `None` if it equals the stored
    /// status.
    pub(super) fn compute_application_status(
        &self,
        context: &PlanContext,
        binding: &ResourceBinding,
        template: &ResourceTemplate,
        now: Timestamp,
    ) -> Option<Value> {
        let stored = ApplicationStatus::deserialize(template.parse_status()).unwrap_or_default();
        let binding_status = self.compute_binding_status(context, binding, now);
        let mut names_by_status: IndexMap<_, Vec<String>> = IndexMap::new();
        for member_work in &self.member_works {
            let name = &*member_work.cluster;
            let Some(group) = binding_status.get_by_cluster(name) else {
                continue;
            };
            // Until a revision is applied in full, the member keeps the versions of the last one.
            let get_stored_release =
                || (stored.clusters.iter()).find(|status| status.names.contains(name));
            let release = (member_work.is_release_applied())
                .then(|| member_work.describe_release())
                .flatten()
                .or_else(|| get_stored_release().cloned());
            let status = ApplicationClusterStatus {
                names: Vec::new(),
                state: group.state,
                health: group.health,
                message: group.message.clone(),
                ..release.unwrap_or_default()
            };
            names_by_status
                .entry(status)
                .or_default()
                .push(name.clone());
        }
        let mut conditions = binding_status.conditions;
        condition::set_transition_times(&mut conditions, &stored.conditions, now);
        let warnings = self.warnings.iter().take(MAX_WARNINGS);
        let status = ApplicationStatus {
            observed_generation: self.last_edit.as_ref().map_or_else(
                || template.parse_object().generation(),
                |edit| edit.generation,
            ),
            summary: binding_status.summary,
            conditions,
            warnings: warnings
                .map(|warning| truncate_text(&warning.to_string(), MAX_MESSAGE_BYTES))
                .collect(),
            clusters: (names_by_status.into_iter())
                .map(|(status, names)| ApplicationClusterStatus { names, ..status })
                .collect(),
        };
        (status != stored).then(|| json!(status))
    }
}
