import type { JupyterFrontEnd } from '@jupyterlab/application';
import { CommandToolbarButton, PanelWithToolbar, SidePanel } from '@jupyterlab/ui-components';
import { AccordionPanel } from '@lumino/widgets';
import React from 'react';

import { ignoreRepeatedClicks } from './clicks';
import { Command } from './commands';
import { GpuSection } from './components/GpuSection';
import { HolderSection } from './components/HolderSection';
import { NotebookSection } from './components/NotebookSection';
import { gpuIcon } from './icon';
import type { Models } from './models';
import { LiveView } from './view';

const SECTION_HEIGHTS = [0.36, 0.26, 0.38];

export class GpuPanel extends SidePanel {
  private readonly accordion: AccordionPanel;
  private readonly notebookSection: PanelWithToolbar;

  constructor(
    private readonly models: Models,
    commands: JupyterFrontEnd['commands'],
  ) {
    super();
    if (!(this.content instanceof AccordionPanel)) {
      throw new TypeError('The side panel has no accordion.');
    }
    this.accordion = this.content;
    this.id = 'gpumagic-panel';
    this.title.icon = gpuIcon;
    this.title.caption = 'GPU Memory';
    this.addClass('gm-Panel');
    this.content.node.setAttribute('aria-label', 'GPU side panel');
    ignoreRepeatedClicks(this.node);

    const { monitor, notebooks, reclaims, parkings, offloads } = models;
    const everything = [monitor, notebooks, reclaims, parkings, offloads];
    this.addSection('GPU memory', new LiveView([monitor, notebooks], () => <GpuSection {...models} />));
    this.addSection('Who holds it', new LiveView(everything, () => <HolderSection {...models} />));
    this.notebookSection = this.addSection(
      'This notebook',
      new LiveView(everything, () => <NotebookSection {...models} />),
    );
    for (const id of [Command.refresh, Command.untrack]) {
      this.notebookSection.toolbar.addItem(id, new CommandToolbarButton({ commands, id, label: '' }));
    }
    this.accordion.setRelativeSizes(SECTION_HEIGHTS);
  }

  expandNotebookSection(): void {
    this.accordion.expand(this.widgets.indexOf(this.notebookSection));
  }

  protected override onActivateRequest(): void {
    if (!this.node.contains(document.activeElement)) {
      this.accordion.titles[0]?.focus();
    }
  }

  protected override onAfterAttach(): void {
    this.models.monitor.setShowing('panel', this.isVisible);
  }

  protected override onAfterShow(): void {
    this.models.monitor.setShowing('panel', true);
  }

  protected override onAfterHide(): void {
    this.models.monitor.setShowing('panel', false);
  }

  private addSection(label: string, view: LiveView): PanelWithToolbar {
    const section = new PanelWithToolbar();
    section.title.label = label;
    section.addClass('gm-Section');
    view.addClass('gm-Section-body');
    section.addWidget(view);
    this.addWidget(section);
    return section;
  }
}
