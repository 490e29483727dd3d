/* One chunk of fx_tcq_transform. */
#include "formats/trellis.h"
#include "groups.h"

void FX_KERNEL(fx_tcq_transform_chunk)(void *context, int64_t chunk) {
    fx_tcq_job *job = context;
    fx_group_source source;
    fx_open_groups(&source, job, chunk);
    for (const float *x; (x = fx_next_group(&source));) {
        vf32 v[GROUP_VECTORS];
        load_group(x, v);
        switch (job->map) {
        case FX_TCQ_ROTATE: rotate(v); break;
        case FX_TCQ_UNROTATE: unrotate(v); break;
        case FX_TCQ_WHITEN:
            if (!__builtin_isfinite(whiten(v))) fx_refuse_group(job, source.group);
        }
        store_group(job->out + source.group * sizeof v, v);
    }
}
