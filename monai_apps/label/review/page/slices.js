// A cache of one study's slice images, with prefetching.

import { sendRequest } from "./api.js";

const PREFETCH_OFFSETS = [1, -1, 2, -2, 3, -3, 4, -4];
const MAX_IMAGE_COUNT = 200;

export class SliceCache {
  #images = new Map();

  constructor(study) {
    this.study = study;
  }

  /** Return a promise of the image that `options` ({index, level, width, slab_mm}) selects. */
  getImage(options) {
    const key = JSON.stringify(options);
    if (!this.#images.has(key)) {
      const image = sendRequest("GET", "api/slice", {
        image: this.study.id,
        grid: this.study.grid,
        ...options,
      })
        .then((response) => response.blob())
        .then(createImageBitmap);
      image.catch(() => this.#images.delete(key));
      this.#images.set(key, image);
      if (this.#images.size > MAX_IMAGE_COUNT) this.#images.delete(this.#images.keys().next().value);
    }
    return this.#images.get(key);
  }

  /** Fetch adjacent slices while `isCurrent()`, sequentially so that a jump never waits for them. */
  async prefetchAdjacent(options, isCurrent) {
    for (const index of PREFETCH_OFFSETS.map((offset) => options.index + offset)) {
      if (isCurrent() && index >= 0 && index < this.study.shape[0])
        await this.getImage({ ...options, index }).catch(() => {});
    }
  }
}
