//! The errors of applying overrides.

use std::fmt;

use super::pointer::PathError;
use super::{CompiledOverridePolicy, OverriderRef};
use crate::api::budget::BudgetError;
use crate::api::object::ObjectKey;

/// A longer cause loses its middle. It is stored for each failing cluster, and can quote long paths.
const MAX_CAUSE_BYTES: usize = 2048;

/// The fields of built-in kinds that the API server defaults, separated by spaces.
const SERVER_DEFAULTED_FIELDS: &str = "allocateLoadBalancerNodePorts backoffLimit clusterIP \
    clusterIPs completionMode completions concurrencyPolicy defaultMode dnsPolicy \
    enableServiceLinks externalTrafficPolicy failedJobsHistoryLimit failureThreshold \
    imagePullPolicy internalTrafficPolicy ipFamilies ipFamilyPolicy minReplicas nodePort \
    parallelism periodSeconds persistentVolumeClaimRetentionPolicy podManagementPolicy \
    podReplacementPolicy policyTypes progressDeadlineSeconds protocol replicas resources \
    restartPolicy revisionHistoryLimit rollingUpdate maxSurge maxUnavailable schedulerName scheme \
    securityContext sessionAffinity strategy successThreshold successfulJobsHistoryLimit suspend \
    targetPort terminationGracePeriodSeconds terminationMessagePath terminationMessagePolicy \
    timeoutSeconds type updateStrategy volumeMode";

/// A failed override. It names the policy, the rule and the path, and never contains a value.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct OverrideError {
    /// The policy that failed.
    pub(crate) policy: ObjectKey,
    /// The index of the rule that failed; `None` if the policy is invalid.
    pub(crate) rule: Option<usize>,
    /// The field path in the policy, such as `spec.overrideRules[0].overriders.plaintext[1]`.
    pub(crate) field: String,
    /// The operation, its path in the object, and the reason for the failure.
    pub(crate) cause: String,
    /// Whether the error is a missing field that the API server would have defaulted.
    pub(super) is_server_defaulted: bool,
}

impl OverrideError {
    pub(super) fn from_rule(
        policy: &CompiledOverridePolicy,
        rule_index: usize,
        overrider: Option<OverriderRef>,
        error: RuleError,
    ) -> Self {
        let overrider = overrider.map(|overrider| format!(".{overrider}"));
        Self {
            policy: policy.key.clone(),
            rule: Some(rule_index),
            field: format!(
                "{}.overriders{}",
                policy.format_rule_path(rule_index),
                overrider.unwrap_or_default()
            ),
            cause: truncate_middle(error.cause),
            is_server_defaulted: error.is_server_defaulted,
        }
    }

    pub(super) fn from_invalid_policy(policy: &CompiledOverridePolicy) -> Option<Self> {
        Some(Self {
            cause: truncate_middle(format!(
                "the policy is invalid: {}",
                policy.validation_errors()?
            )),
            policy: policy.key.clone(),
            rule: None,
            field: "spec".to_owned(),
            is_server_defaulted: false,
        })
    }

    /// A suffix for the message if the template was read from a file, and so has no server
    /// defaults. Empty unless the missing field is such a default.
    pub(crate) fn get_offline_hint(&self) -> &'static str {
        if self.is_server_defaulted {
            " (an API server would default this field, so the patch may succeed on a hub; `add` \
             succeeds with or without the field)"
        } else {
            ""
        }
    }
}

fn truncate_middle(cause: String) -> String {
    if cause.len() <= MAX_CAUSE_BYTES {
        return cause;
    }
    let head_end = cause.floor_char_boundary(MAX_CAUSE_BYTES / 2);
    let tail_start = cause.ceil_char_boundary(cause.len() - MAX_CAUSE_BYTES / 2);
    [&cause[..head_end], "...", &cause[tail_start..]].concat()
}

impl fmt::Display for OverrideError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.rule {
            Some(rule) => write!(f, "{}, rule {rule}: {}", self.policy, self.cause),
            None => write!(f, "{}: {}", self.policy, self.cause),
        }
    }
}

impl std::error::Error for OverrideError {}

/// An error in one rule, without the policy and the rule index.
pub(super) struct RuleError {
    pub(crate) cause: String,
    pub(crate) is_server_defaulted: bool,
}

impl RuleError {
    pub(crate) fn from_path_error(
        action: impl fmt::Display,
        path: &str,
        error: &PathError,
    ) -> Self {
        let is_defaulted = |missing_path: &str| {
            missing_path.starts_with("/spec/")
                && SERVER_DEFAULTED_FIELDS
                    .split(' ')
                    .any(|field| missing_path.rsplit('/').next() == Some(field))
        };
        let is_server_defaulted =
            matches!(error, PathError::Missing { path, .. } if is_defaulted(path));
        Self {
            cause: format!("{action} {path}: {error}"),
            is_server_defaulted,
        }
    }
}

impl From<BudgetError> for RuleError {
    fn from(error: BudgetError) -> Self {
        error.to_string().into()
    }
}

impl From<String> for RuleError {
    fn from(cause: String) -> Self {
        Self {
            cause,
            is_server_defaulted: false,
        }
    }
}
