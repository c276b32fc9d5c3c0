"""The metrics whose names say whether a lower or a higher value is better."""

import re

# Whole names only. A part of one says nothing: `incorrect` is no correlation, and `neg_log_loss` no loss.
_LOWER_IS_BETTER = re.compile(
    r"loss|log_loss|nll|cross_entropy|perplexity|ppl|bp[bcd]|err|error|error_rate|r?mse|rmsle|mae|s?mape|[wc]er|fid"
    r"|mean_(squared|absolute)_error|lpips|ece|brier(_score)?|\d+bit_loss"
)
_HIGHER_IS_BETTER = re.compile(
    r"(top|acc)_?\d+|acc|(balanced_)?accuracy|precision|recall|((macro|micro|weighted)_)?f1(_score)?|auc|auroc|roc_auc"
    r"|m?a[pr](_?\d+)?|average_precision|m?iou|mean_iou|dice|r2(_score)?|pearson|spearman|kappa|mcc|nmi|mrr|ndcg|bleu"
    r"|(kmeans|probe)_accuracy|(\d+bit|knn|neighbour)_top1|rouge_?(\d|l|lsum)"
    r"|exact_match|psnr|ssim|reward|score"
)


def is_lower_better(name: str) -> bool | None:
    if _LOWER_IS_BETTER.fullmatch(name.lower()):
        return True
    return False if _HIGHER_IS_BETTER.fullmatch(name.lower()) else None
