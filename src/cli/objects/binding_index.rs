//! A snapshot of the hub's bindings and propagation policies.

use std::collections::BTreeMap;

use anyhow::Context;
use futures::{StreamExt, stream};
use serde_json::Value;

use super::MAX_CONCURRENT_REQUESTS;
use super::lookup::{BatchReader, ObjectDetail};
use crate::api::binding::{ResourceBinding, get_binding_resource};
use crate::api::condition::{self, ScheduledReason};
use crate::api::decode::get_decode_error;
use crate::api::object::{ObjectExt, ObjectKey};
use crate::api::{self, KnownResource};
use crate::propagation::plan::{PlanContext, ResourceTemplate};
use crate::propagation::scheduler;
use crate::runtime::client::{Client, Error, ListQuery, ServedResource, ignore_not_found};

#[derive(Default)]
pub(crate) struct BindingIndex {
    /// Keyed by template.
    pub(crate) bindings: BTreeMap<ObjectKey, ResourceBinding>,
    /// The keys of bindings that failed to decode; their target clusters are unknown.
    pub(crate) undecodable_bindings: Vec<ObjectKey>,
    /// The keys of propagation policies that failed to decode; what they select is unknown.
    undecodable_policies: Vec<ObjectKey>,
    /// Whether a list returned HTTP 404, as on an API server that is not a hub.
    pub(crate) has_unserved_kinds: bool,
    /// Contains only the propagation policies.
    context: PlanContext,
}

impl BindingIndex {
    pub(crate) async fn read_from_hub(hub: &Client) -> anyhow::Result<Self> {
        let mut index = Self::default();
        for kind in [api::RESOURCE_BINDING, api::CLUSTER_RESOURCE_BINDING] {
            for object in index.list_objects(hub, kind).await? {
                match ResourceBinding::from_object(&object) {
                    Ok(binding) => {
                        index.bindings.insert(binding.get_template_key(), binding);
                    }
                    Err(_) => index.undecodable_bindings.push(object.to_key()),
                }
            }
        }
        for kind in [api::PROPAGATION_POLICY, api::CLUSTER_PROPAGATION_POLICY] {
            for object in index.list_objects(hub, kind).await? {
                if get_decode_error(&object).is_some() {
                    index.undecodable_policies.push(object.to_key());
                }
                index
                    .context
                    .propagation_policies
                    .insert(scheduler::CompiledPropagationPolicy::from_object(&object).into());
            }
        }
        Ok(index)
    }

    async fn list_objects(
        &mut self,
        hub: &Client,
        kind: KnownResource,
    ) -> anyhow::Result<Vec<Value>> {
        let objects = ignore_not_found(hub.list_objects(&ListQuery::new(kind)).await);
        let objects = objects.with_context(|| format!("cannot list the hub's {}", kind.plural))?;
        self.has_unserved_kinds |= objects.is_none();
        Ok(objects.unwrap_or_default())
    }

    /// Finds an undecodable binding or policy that can apply to the objects of `namespace`, which
    /// is empty for cluster-scoped objects.
    pub(crate) fn find_undecodable_input(&self, namespace: &str) -> Option<&ObjectKey> {
        let mut bindings = self.undecodable_bindings.iter();
        let mut policies = self.undecodable_policies.iter();
        bindings
            .find(|key| key.namespace() == namespace)
            .or_else(|| policies.find(|key| [namespace, ""].contains(&key.namespace())))
    }

    /// Returns whether a policy selects `object`, or it is a Namespace that propagates
    /// automatically.
    pub(crate) fn is_selected(&self, object: &Value) -> bool {
        let template = ResourceTemplate::new(object.clone());
        template.is_auto_propagated() || self.context.find_claiming_policy(&template, None).is_ok()
    }

    /// Returns the policy that would claim the new template `object` after `policy` is stored.
    pub(crate) fn predict_matching_policy(
        mut self,
        object: &Value,
        policy: &Value,
    ) -> Option<ObjectKey> {
        self.context
            .propagation_policies
            .insert(scheduler::CompiledPropagationPolicy::from_object(policy).into());
        self.context
            .find_claiming_policy(&ResourceTemplate::new(object.clone()), None)
            .ok()
            .map(|claiming_policy| claiming_policy.key.clone())
    }

    /// Returns whether `object` is propagated only if a propagation policy selects it.
    pub(crate) fn requires_policy(object: &Value) -> bool {
        let template = ResourceTemplate::new(object.clone());
        template.is_eligible() && !api::NAMESPACE.matches_key(&template.key)
    }
}

/// Reads the binding of `template` by name, which needs no `list` permission.
pub(crate) async fn read_binding(
    hub: &Client,
    template: &ObjectKey,
) -> anyhow::Result<Option<ResourceBinding>> {
    hub.get_binding(template)
        .await
        .with_context(|| format!("cannot read the binding of {template}"))
}

/// Reads the binding of each of `templates`, with lists where they are permitted and cheaper.
pub(crate) async fn read_bindings<'a>(
    hub: &Client,
    templates: &[&'a ObjectKey],
) -> Vec<(&'a ObjectKey, Result<Option<ResourceBinding>, Error>)> {
    let get_resource =
        |key: &ObjectKey| ServedResource::from(get_binding_resource(key.namespace()));
    let list_keys = templates
        .iter()
        .map(|template| (get_resource(template), template.namespace()));
    let reader = &BatchReader::new(hub, list_keys, ObjectDetail::Full).await;
    let read_object =
        |key: ObjectKey| async move { reader.get_object(&get_resource(&key), &key).await };
    stream::iter(templates)
        .map(async |&template| (template, Client::find_binding(template, read_object).await))
        .buffered(MAX_CONCURRENT_REQUESTS)
        .collect()
        .await
}

/// A `Scheduled` condition that is not True.
pub(crate) struct UnscheduledStatus<'a> {
    pub(crate) reason: Option<ScheduledReason>,
    pub(crate) message: &'a str,
    /// False if the template needs no placement, because it is deleted or no policy claims it.
    pub(crate) is_failure: bool,
}

/// Returns `None` if `binding` is scheduled or has no `Scheduled` condition yet.
pub(crate) fn find_unscheduled_status(binding: &ResourceBinding) -> Option<UnscheduledStatus<'_>> {
    let scheduled = condition::find_condition(&binding.status.conditions, condition::SCHEDULED)
        .filter(|scheduled| !scheduled.is_true())?;
    let reason = scheduled.parse_reason();
    let is_removed = matches!(reason, Some(ScheduledReason::Removed(_)));
    Some(UnscheduledStatus {
        reason,
        message: &scheduled.message,
        is_failure: binding.spec.policy.is_some() && !is_removed,
    })
}

/// Returns why the hub cannot reconcile the template of `binding`, whose status is then outdated.
pub(crate) fn find_reconcile_failure(binding: &ResourceBinding) -> Option<&str> {
    condition::find_condition(&binding.status.conditions, condition::FULLY_APPLIED)
        .filter(|applied| applied.reason == condition::NOT_RECONCILED)
        .map(|applied| applied.message.as_str())
}
