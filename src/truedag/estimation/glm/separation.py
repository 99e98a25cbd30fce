"""Detection of coefficients that have no finite estimate."""

import numpy as np

from truedag.estimation.design.groups import GroupMeans
from truedag.estimation.design.model_data import ModelData
from truedag.estimation.glm.families.base import Family
from truedag.estimation.linalg.cross_products import compute_stacked_products, select_replicates
from truedag.estimation.linalg.orthogonalization import orthogonalize_columns
from truedag.language.values import Array

_BOUNDARY_TOLERANCE = 1e-7


def find_separation_directions(
    data: ModelData, family: Family, mean: Array, suspects: Array, aliased: Array
) -> Array | None:
    """Return the directions in which coefficients diverge, as in `Solution`, or None.

    Under separation, the means of some rows converge to their responses, and those rows carry no
    information. A combination of coefficients is finite if and only if the other rows determine
    it. Only the replicates in which `suspects` is true are examined.
    """
    indices = np.flatnonzero(suspects)
    design, unpenalized_count = data.design, data.design.unpenalized_count
    if not (family.bounds and len(indices) and unpenalized_count):
        return None
    y, fitted = select_replicates(data.y, indices), select_replicates(data.frame.ones, indices)
    is_at_bound = (
        np.isin(y, family.bounds) & (np.abs(y - mean[indices]) < _BOUNDARY_TOLERANCE) & (fitted > 0)
    )
    if not (has_bound_row := is_at_bound.any(1)).any():
        return None
    indices, informative = indices[has_bound_row], (fitted * ~is_at_bound)[has_bound_row]
    columns = [select_replicates(column, indices) for column in design.columns[:unpenalized_count]]
    if aliased[indices].any():
        columns = [column * ~aliased[indices, j, None] for j, column in enumerate(columns)]
    if (groups := design.absorbed_groups) is not None:
        means = GroupMeans(select_replicates(groups, indices), informative)
        columns = [means.subtract_means(column) for column in columns]
    products = compute_stacked_products(columns, informative)
    null_directions = orthogonalize_columns(
        products, columns, informative, design.has_intercept
    ).null_directions
    if null_directions is None:
        return None
    directions = np.zeros((*aliased.shape, aliased.shape[1]))
    directions[indices, :unpenalized_count, :unpenalized_count] = (
        null_directions * ~aliased[indices, :unpenalized_count, None]
    )
    return directions if directions.any() else None
