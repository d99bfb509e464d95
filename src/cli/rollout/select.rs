//! Resolves a command's name argument to Rollouts.

use std::collections::HashMap;

use anyhow::{bail, ensure};
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::api::object::{GroupKind, ObjectExt, ObjectKey, format_truncated_list};
use crate::api::rollout::{ANY_NAMESPACE, KindSummary, Rollout};
use crate::api::{ROLLOUT, labels};
use crate::cli::clients;
use crate::cli::objects::resource_args;
use crate::runtime::client::{Client, ListQuery};

/// The Rollouts that a command selects.
#[derive(Default)]
pub(crate) struct RolloutSelection {
    pub(crate) rollouts: Vec<Rollout>,
    /// The error of each selected Rollout that cannot be decoded.
    pub(crate) decode_errors: Vec<String>,
}

impl RolloutSelection {
    pub(crate) fn ensure_decoded(&self) -> anyhow::Result<()> {
        ensure!(
            self.decode_errors.is_empty(),
            "{}; the hub suspends the templates of such a Rollout",
            self.decode_errors.join("; ")
        );
        Ok(())
    }

    fn is_empty(&self) -> bool {
        self.rollouts.is_empty() && self.decode_errors.is_empty()
    }
}

#[derive(clap::Args)]
pub(crate) struct RolloutNameArgs {
    /// A workload, as NAME or KIND/NAME, or a rollout policy
    name: String,
    /// Search all namespaces
    #[arg(short = 'A', long)]
    all_namespaces: bool,
}

#[derive(clap::Args)]
pub(crate) struct RolloutFilterArgs {
    /// A workload, as NAME or KIND/NAME, or a rollout policy
    pub(crate) name: Option<String>,
    /// Search all namespaces
    #[arg(short = 'A', long)]
    all_namespaces: bool,
}

impl RolloutNameArgs {
    pub(crate) fn to_filter(&self) -> RolloutFilterArgs {
        RolloutFilterArgs {
            name: Some(self.name.clone()),
            all_namespaces: self.all_namespaces,
        }
    }
}

impl RolloutFilterArgs {
    /// Returns the Rollouts that match `name`, or all in the namespace if `name` is unset.
    pub(crate) async fn find_rollouts(&self, hub: &Client) -> anyhow::Result<RolloutSelection> {
        let namespace = if self.all_namespaces {
            ""
        } else {
            hub.default_namespace()
        };
        let selection = self
            .select_rollouts(hub, list_rollouts(hub, namespace).await?)
            .await?;
        if !selection.is_empty() || self.name.is_none() || self.all_namespaces {
            return Ok(selection);
        }
        // The template may be cluster-scoped. A failed list, as for a tenant, counts as no match.
        self.select_rollouts(
            hub,
            list_rollouts(hub, labels::SYSTEM_NAMESPACE)
                .await
                .unwrap_or_default(),
        )
        .await
    }

    /// Like [`Self::find_rollouts`], but fails if none matches or a match cannot be decoded.
    pub(crate) async fn require_rollouts(&self, hub: &Client) -> anyhow::Result<Vec<Rollout>> {
        let selection = self.find_rollouts(hub).await?;
        selection.ensure_decoded()?;
        ensure!(!selection.rollouts.is_empty(), self.format_not_found(hub));
        Ok(selection.rollouts)
    }

    /// Like [`Self::find_rollouts`], but fails unless exactly one matches.
    pub(crate) async fn require_single_rollout(&self, hub: &Client) -> anyhow::Result<Rollout> {
        match <[Rollout; 1]>::try_from(self.require_rollouts(hub).await?) {
            Ok([rollout]) => Ok(rollout),
            Err(rollouts) => bail!(
                "several rollouts match; select one of {} as KIND/NAME",
                format_truncated_list(rollouts.iter().map(Rollout::get_root_key), 8)
            ),
        }
    }

    pub(crate) fn format_not_found(&self, hub: &Client) -> String {
        let namespace_suffix = if self.all_namespaces {
            String::new()
        } else {
            format!(" in namespace {}", hub.default_namespace())
        };
        match &self.name {
            Some(name) => format!(
                "no rollout of {name}{namespace_suffix}: a workload has a Rollout only if a \
                 rollout policy selects it"
            ),
            None => format!("no rollouts{namespace_suffix}"),
        }
    }

    async fn select_rollouts(
        &self,
        hub: &Client,
        objects: Vec<Value>,
    ) -> anyhow::Result<RolloutSelection> {
        let mut decode_errors = HashMap::new();
        let mut rollouts = Vec::new();
        for object in &objects {
            match Rollout::from_object(object) {
                Ok(rollout)
                    if rollout.status.revision == 0 && rollout.status.write_error.is_empty() => {}
                Ok(rollout) => rollouts.push(rollout),
                Err(error) => {
                    decode_errors.insert((object.namespace(), object.name()), error.to_string());
                    rollouts.push(decode_names(object));
                }
            }
        }
        let mut selection = RolloutSelection::default();
        for rollout in self.filter_rollouts_by_name(hub, rollouts).await? {
            match decode_errors.get(&(
                rollout.metadata.namespace.as_str(),
                rollout.metadata.name.as_str(),
            )) {
                Some(error) => selection.decode_errors.push(error.clone()),
                None => selection.rollouts.push(rollout),
            }
        }
        Ok(selection)
    }

    async fn filter_rollouts_by_name(
        &self,
        hub: &Client,
        mut rollouts: Vec<Rollout>,
    ) -> anyhow::Result<Vec<Rollout>> {
        let Some(name_argument) = self.name.as_deref() else {
            return Ok(rollouts);
        };
        // A cluster-wide rollout can have templates with the same name in other namespaces.
        let is_named = |key: &ObjectKey, name: &str| {
            key.name() == name
                && (self.all_namespaces || ["", hub.default_namespace()].contains(&key.namespace()))
        };
        let namespace = if self.all_namespaces {
            ANY_NAMESPACE
        } else {
            hub.default_namespace()
        };
        let list_summarized_kinds = |rollout: &Rollout, name: &str| -> Vec<GroupKind> {
            let summaries = rollout.status.pages.kinds.iter();
            summaries
                .filter(|summary| summary.contains_name(namespace, name) == Some(true))
                .map(KindSummary::to_group_kind)
                .collect()
        };
        if let Some((kind, name)) = name_argument.split_once('/') {
            let kinds =
                resource_args::resolve_kind(&clients::discover_hub_resources(hub).await?, kind);
            ensure!(!kinds.is_empty(), "the hub serves no kind {kind}");
            rollouts.retain(|rollout| {
                let keys = rollout
                    .iter_template_keys()
                    .chain(rollout.get_policy_key())
                    .chain([ROLLOUT.build_key("", &rollout.metadata.name)]);
                keys.filter(|key| is_named(key, name))
                    .map(|key| key.group_kind().clone())
                    .chain(list_summarized_kinds(rollout, name))
                    .any(|named_kind| kinds.iter().any(|kind| kind.group_kind() == named_kind))
            });
            return Ok(rollouts);
        }
        let compute_match_rank = |rollout: &Rollout| {
            let names = [
                &rollout.metadata.name,
                &rollout.spec.resource.name,
                &rollout.status.policy.name,
            ];
            let index = names.iter().position(|name| *name == name_argument);
            index.or_else(|| {
                let is_listed = rollout
                    .iter_template_keys()
                    .any(|key| is_named(&key, name_argument));
                (is_listed || !list_summarized_kinds(rollout, name_argument).is_empty())
                    .then_some(names.len())
            })
        };
        let best_rank = rollouts.iter().filter_map(compute_match_rank).min();
        rollouts.retain(|rollout| best_rank.is_some() && compute_match_rank(rollout) == best_rank);
        Ok(rollouts)
    }
}

async fn list_rollouts(hub: &Client, namespace: &str) -> anyhow::Result<Vec<Value>> {
    let query = ListQuery {
        namespace: namespace.into(),
        ..ListQuery::new(ROLLOUT)
    };
    clients::list_hub_objects(hub, &query).await
}

/// A Rollout with only the readable fields of `object` by which a name selects it.
fn decode_names(object: &Value) -> Rollout {
    fn decode_or_default<T: DeserializeOwned + Default>(field: &Value) -> T {
        T::deserialize(field).unwrap_or_default()
    }
    let mut rollout = Rollout {
        metadata: decode_or_default(&object["metadata"]),
        ..Rollout::default()
    };
    rollout.spec.resource = decode_or_default(&object["spec"]["resource"]);
    rollout.status.policy = decode_or_default(&object["status"]["policy"]);
    rollout.status.objects = decode_or_default(&object["status"]["objects"]);
    rollout.status.pages = decode_or_default(&object["status"]["pages"]);
    rollout
}
