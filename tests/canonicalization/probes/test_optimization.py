import torch

from fmc_utils.canonicalization.probes.optimization import fit_standardized_weights


def test_fit_standardized_weights_recovers_linear_map_despite_feature_scales():
    scales = torch.tensor([100.0, 0.1, 0.0])  # the last feature is constant
    features = 5 + scales * torch.randn(50, 4, 3, generator=torch.Generator().manual_seed(0))
    expected_mean = features.mean((0, 1))
    expected_slopes = torch.tensor([[0.02], [-10.0], [0.0]])
    targets = (features - expected_mean) @ expected_slopes

    def compute_loss(weights, standardized_features):
        return (standardized_features @ weights - targets).square().mean()

    weights, mean, std = fit_standardized_weights(features, (3, 1), compute_loss)

    torch.testing.assert_close(mean, expected_mean)
    torch.testing.assert_close(weights / std[:, None], expected_slopes, atol=1e-3, rtol=1e-3)
